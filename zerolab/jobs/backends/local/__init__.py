"""Jobs on this computer, for `--here`."""

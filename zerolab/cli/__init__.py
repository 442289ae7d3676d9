"""The `zerolab` command: parses arguments and prints. Slow imports wait until they are used."""

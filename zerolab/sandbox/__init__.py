"""Stand-in machines on this computer. They yield SSH hosts, and the stack knows no more."""

"""VMs and other SSH hosts, with their firewall and the export of /shared."""

"""Read-only checks of Proxmox hosts against a plan. `pulumi preview` runs them too."""

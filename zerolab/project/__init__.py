"""New Pulumi projects that use the installed package."""

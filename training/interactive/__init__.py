"""The pod of a shell or a notebook."""

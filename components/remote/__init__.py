"""Reaching a machine over SSH, and reading what its scripts report."""

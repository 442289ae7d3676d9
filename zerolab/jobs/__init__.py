"""Submitting runs, following them, and the files on /shared."""

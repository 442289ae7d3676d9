"""Pinned programs, downloaded or built into the cache."""

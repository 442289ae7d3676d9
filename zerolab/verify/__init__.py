"""Checks of a deployed lab."""

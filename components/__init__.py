"""Pulumi components. Each turns a finished plan into resources, and calculates nothing."""

"""Downloading, loading, adapting and exporting a model."""

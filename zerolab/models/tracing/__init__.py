"""Profiles a model by running its real class without weights. Needs torch."""

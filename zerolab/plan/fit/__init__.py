"""Fits a run into a lab: the fastest setting that has room, or the ways out."""

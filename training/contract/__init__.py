"""A job as it is published, its folder and its results. Nothing here needs torch."""

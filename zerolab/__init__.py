"""zerolab: one file turns a few GPU hosts into a place to train language models."""

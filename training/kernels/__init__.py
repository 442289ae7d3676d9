"""Faster ways to compute the same results, and the checks that compare them."""

"""Code that replaces or reaches into parts of a library. Recheck it when a pin moves."""

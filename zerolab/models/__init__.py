"""Models' configs and shapes, and the lock that pins them."""

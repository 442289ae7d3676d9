"""`queue-keeper`, which runs in a pod beside Kueue. Standard library and relative imports only."""

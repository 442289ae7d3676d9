"""What a run reports: metrics, memory peaks and the cause of a failure."""

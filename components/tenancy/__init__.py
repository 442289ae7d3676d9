"""The namespace in which jobs run, who may use it, and what they may do there."""

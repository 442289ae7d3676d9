"""The namespaces in which jobs run, who may use them, and what they may do there."""

"""`zerolab eval`: a run's export beside the model that it started from."""

"""The error that a job reports without a traceback."""


class RunError(Exception):
    """A failure whose message says all that the user needs."""

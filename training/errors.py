"""Errors whose message says all that the user needs, and phrases for their fixes."""

import difflib
from collections.abc import Iterable


class RunError(Exception):
    """A failure whose message says all that the user needs."""


class UntrainableError(RunError):
    """zerolab's loop cannot train a model. `reason` follows the model's name and a colon."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason, fix)
        self.reason, self.fix = reason, fix

    def __str__(self) -> str:
        return f"the model cannot be trained: {self.reason}; {self.fix}"


class BadValueError(ValueError):
    """Raised by a field's validator. The reader adds the path and the line."""

    def __init__(self, message: str, fix: str) -> None:
        super().__init__(message)
        self.fix = fix


def either(choices: Iterable[object]) -> str:
    """`a, b or c`"""
    *first, last = map(str, choices)
    return f"{', '.join(first)} or {last}" if first else last


def suggest(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {close[0]}?" if close else f"use {either(choices)}"


class StoppedError(Exception):
    """Ends a job that has neither failed nor finished."""

"""Errors from dynamic providers without a traceback, which Pulumi's host would print."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from zerolab.errors import ZerolabError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def plain_errors(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(method)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return method(*args, **kwargs)
        except ZerolabError as error:
            sys.tracebacklimit = 0
            raise error from None

    return run


def warn(text: str) -> None:
    """A provider has no log of its own, but Pulumi shows its standard error."""
    print(f"warning: {text}", file=sys.stderr, flush=True)

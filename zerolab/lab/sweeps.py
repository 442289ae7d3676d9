"""A run's `sweep` stands for one run for each combination of its values."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from zerolab.lab.fields import name_with
from zerolab.lab.problems import BadValueError
from zerolab.training.contract.values import switch

MAX_COMBINATIONS = 64
_EXAMPLE = "write it like {learning_rate: [1e-4, 2e-4], lora.rank: [8, 32]}"


class NameTaken(str):
    """In place of a sweep, one of whose runs would have the name of another run."""


def swept_values(written: object) -> dict[str, list[Any]]:
    """By the key's dotted path, also where it was written nested."""
    if isinstance(written, NameTaken):
        raise BadValueError(f"makes a run {written}, and there is one already", "rename either")
    if not isinstance(written, dict) or not written:
        raise BadValueError("does not list values by their keys", _EXAMPLE)
    found = dict(_flat(written, ""))
    if (count := math.prod(map(len, found.values()))) > MAX_COMBINATIONS:
        message = f"has {count:,} combinations, and the most is {MAX_COMBINATIONS}"
        raise BadValueError(message, "list fewer values")
    return found


def _flat(written: dict[Any, Any], prefix: str) -> Iterator[tuple[str, list[Any]]]:
    for key, values in written.items():
        if isinstance(values, dict) and values:
            yield from _flat(values, f"{prefix}{key}.")
        elif not (isinstance(values, list) and values):
            raise BadValueError(f"has no list of values for {prefix}{key}", _EXAMPLE)
        elif str(key).startswith(("sweep", "enabled")):
            raise BadValueError(f"cannot vary {key}", "remove that")
        elif twice := [value for at, value in enumerate(values) if value in values[:at]]:
            raise BadValueError(f"has {twice[0]} twice for {prefix}{key}", "list it once")
        else:
            yield f"{prefix}{key}", values


def combinations(name: str, run: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each one's name and keys. The last swept key changes first."""
    swept = swept_values(run["sweep"])
    found = {}
    for number, values in enumerate(itertools.product(*swept.values()), 1):
        keys = {key: value for key, value in run.items() if key != "sweep"}
        for path, value in zip(swept, values, strict=True):
            keys = _with(keys, path, value)
        found[name_with(name, str(number))] = keys
    return found


def _with(section: object, path: str, value: object) -> dict[str, Any]:
    keys = turned if isinstance(turned := switch(section), dict) else {}
    key, _, rest = path.partition(".")
    return {**keys, key: _with(keys.get(key), rest, value) if rest else value}

"""The values in a row, as JSON, a table's cells and Parquet hold them."""

import json
import math
from typing import Any, Self

from zerolab.training.contract.data_settings import FLAG_KEYS

Record = dict[str, Any]

MAP_COLUMNS = "say which is which in the run, like columns: {prompt: question, completion: answer}"


class BadRowError(Exception):
    """Its message follows the row's place: "line 3, has no ..."."""


class EmptyRowError(BadRowError):
    """Well formed, with nothing to learn from. Public data sets often have a few."""


class MaskedRowError(BadRowError):
    """Its own keys say that it is not to be learned."""


class Number(float):
    """A fraction in JSON that keeps its spelling, since an answer of 1.10 is not one of 1.1."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def shown(value: object) -> str:
    return as_json(value)[:40].encode(errors="backslashreplace").decode()


def is_filled(value: object) -> bool:
    """A table has null or an empty cell where a row lacks a key, and pandas has NaN."""
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    return value not in (None, [], {}) and not (isinstance(value, float) and math.isnan(value))


def as_text(value: object) -> str | None:
    """A number, true or false is the text that spells it. None for a list or an object."""
    if isinstance(value, str):
        return value
    if not is_filled(value):
        return ""
    if isinstance(value, Number):
        return value.spelling
    return as_json(value) if isinstance(value, int | float) else None


def parsed(value: Any, name: str) -> Any:
    """A cell of a table holds its list or object as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, parse_float=Number) if value.strip() else None
    except (ValueError, RecursionError):
        raise BadRowError(f"has {shown(value)} as {name}, which is not JSON") from None


def list_at(record: Record, key: str) -> list[Any]:
    value = parsed(record.get(key), f'its "{key}"')
    if is_filled(value) and not isinstance(value, list):
        raise BadRowError(f'has {shown(value)} as its "{key}"; give it a list')
    return value if isinstance(value, list) else []


def flags_in(record: Record) -> Record:
    """The keys that say whether a row or a turn is learned, unless they are null or blank."""
    return {key: record[key] for key in FLAG_KEYS if record.get(key) not in (None, "")}


def truth_of(key: str, value: object) -> bool | None:
    """What a flag such as `weight` says, or None if it says something else than yes or no."""
    if (word := str(value).strip().lower()) in ("true", "false"):
        return word == "true"
    if key == "label":  # whose 0 and 1, or yes and no, may well be two classes
        return None
    if word in ("yes", "no"):
        return word == "yes"
    try:
        return {0.0: False, 1.0: True}.get(float(word))
    except ValueError:
        return None


def lacks(record: Record, wanted: str, fix: str = MAP_COLUMNS) -> BadRowError:
    keys = [str(key)[:40] for key in list(record)[:12]]
    return BadRowError(f"has the keys {keys} but no {wanted}; {fix}")

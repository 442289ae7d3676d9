"""Two values that differ, as a report may show them: short, and without secrets."""

import contextlib
import json
import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

HIDDEN = "(hidden)"
_LONGEST = 240
# NOPASSWD is a rule of sudo, and what follows it is what the reader must see.
_WORD = (
    r"(?:(?<!NO)passw|passphrase|secret|token|credential|(?:api|access|private)[ _-]?key"
    r"|\bauth\b)\w*"
)
_SECRET_NAME = re.compile(_WORD, re.IGNORECASE)
_HARMLESS = re.compile(r"true|false|\d{1,3}")
# What stands before a secret: in a setting, in a container's env, in its arguments, in an address.
_SECRET_VALUE = re.compile(
    rf"""({_WORD}["']?(?:, "value")?\s*[:=]\s*|--[\w-]*{_WORD}(?:", |\s+)|Bearer\s+)"""
    r"""(?!true\b|false\b)(?:"[^"]*"|'[^']*'|[^\s"]+)|(://)[^/\s"]+(?=@)""",
    re.IGNORECASE,
)

Difference = tuple[str, str | None, str | None]
"""A field, and its two values."""


def joined(field: str, key: str) -> str:
    return f"{field}.{key}".lstrip(".") if re.fullmatch(r"[\w-]+", key) else f'{field}["{key}"]'


def leaves(field: str, expected: Any, actual: Any) -> Iterator[Difference]:
    """Looks into mappings, and into texts that are JSON or have several lines."""
    if expected == actual:
        return
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in {**expected, **actual}:
            yield from leaves(joined(field, key), expected.get(key), actual.get(key))
    elif isinstance(expected, str) and isinstance(actual, str) and "\n" in expected + actual:
        yield from _in_json(field, expected, actual) or [_first_line(field, expected, actual)]
    else:
        yield field, shown(field, expected), shown(field, actual)


def _in_json(field: str, expected: str, actual: str) -> list[Difference]:
    with contextlib.suppress(ValueError, RecursionError):
        return list(leaves(field, json.loads(expected), json.loads(actual)))
    return []


def _first_line(field: str, expected: str, actual: str) -> Difference:
    lines = actual.split("\n")
    pairs = enumerate(zip_longest(expected.split("\n"), lines), 1)
    number, old, new = next((n, old, new) for n, (old, new) in pairs if old != new)
    if not old and not new:  # what was appended after a blank line
        new = next(filter(None, lines[number:]), new)
    return f"{field}, line {number}", shown(field, old), shown(field, new)


def shown(field: str, value: Any) -> str | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    named = _SECRET_NAME.search(field.rpartition("/")[2]) and not _HARMLESS.fullmatch(text)
    if named or "PRIVATE KEY" in text:
        return HIDDEN
    text = _SECRET_VALUE.sub(lambda match: (match[1] or match[2]) + HIDDEN, text[: _LONGEST * 20])
    # Control characters would act on the terminal.
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."

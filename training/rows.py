"""Reads a data file's rows as text. Needs no torch, so a file can be checked before upload."""

import json
from collections.abc import Iterator
from pathlib import Path

from zerolab.training.contract import JSON_LINES_SUFFIXES, RunError

MAX_LINE_CHARACTERS = 10_000_000


def read_rows(file: Path) -> Iterator[str]:
    """A row on each line: the line itself, or its JSON's `text`. Blank lines are not rows."""
    is_json = file.suffix.lower() in JSON_LINES_SUFFIXES
    found = False
    try:
        with file.open(encoding="utf-8-sig") as stream:
            lines = iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), "")
            for number, line in enumerate(lines, 1):
                place = f"{file}, line {number}"
                if len(line) > MAX_LINE_CHARACTERS:
                    raise RunError(f"{place}, has over {MAX_LINE_CHARACTERS} characters; split it")
                if "\0" in line:
                    raise RunError(f"{file} is not UTF-8 text; save it as UTF-8")
                # Files that were joined with `cat` have a byte-order mark at each seam.
                if row := line.lstrip("\ufeff").strip():
                    found = True
                    yield _text_of(row, place) if is_json else row
    except UnicodeDecodeError:
        raise RunError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise RunError(f"cannot read the data file {file}: {error.strerror}") from None
    if not found:
        raise RunError(f"{file} has no rows")


def _text_of(line: str, place: str) -> str:
    shape = 'each line must be one whole object, like {"text": "..."}'
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise RunError(f"{place}, is not JSON ({getattr(error, 'msg', error)}); {shape}") from None
    if not isinstance(record, dict):
        raise RunError(f"{place}, is not an object; {shape}")
    if "text" not in record:
        raise RunError(f'{place}, has the keys {list(record)} but no "text"; {shape}')
    text = record["text"]
    if not isinstance(text, str) or not text.strip():
        raise RunError(
            f'{place}, has {json.dumps(text)[:40]} as its "text"; give it text, or remove it'
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RunError(
            f"{place}, has half of a character (a lone \\ud escape); remove it"
        ) from None
    return text

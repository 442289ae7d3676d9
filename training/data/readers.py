"""Reads text, JSON and CSV files a record at a time, with the standard library alone."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from zerolab.training.contract.spec import JSON_LINES_SUFFIXES
from zerolab.training.data.lines import (
    MAX_LINE_CHARACTERS,
    TOO_LONG,
    Records,
    UnreadableError,
    check_text,
    lines_of,
)
from zerolab.training.data.tables import Columns, Note, table_records
from zerolab.training.data.values import BadRowError, Number, Record

TABLE_SUFFIXES = (".csv", ".tsv")

_PIECE_CHARACTERS = 2**16
_DECODER = json.JSONDecoder(parse_float=Number)
# Files that were joined with `cat` have a byte-order mark at each seam.
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


def read_records(file: Path, columns: Columns, note: Note, plain: bool = False) -> Records:
    """A line of a text file is the row {"text": ...}. `plain` says that it is meant as text."""
    suffix = file.suffix.lower()
    with file.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
        try:
            if suffix in (*TABLE_SUFFIXES, *JSON_LINES_SUFFIXES):
                _refuse_code_fence(stream)
            if suffix in TABLE_SUFFIXES:
                yield from table_records(lines_of(stream), columns, note)
            elif suffix not in JSON_LINES_SUFFIXES:
                for index, (number, line) in enumerate(_filled_lines(stream)):
                    if not plain:
                        _refuse_structure(number, line, index == 0, columns)
                    yield f"line {number}", {"text": line}
            elif _spans_lines(stream, suffix):
                yield from _JsonStream(stream).records()
            else:
                yield from ((f"line {n}", _json_line(line)) for n, line in _filled_lines(stream))
        except UnreadableError as error:
            yield f"line {error.line}", BadRowError(str(error))


def _filled_lines(stream: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines_of(stream), 1):
        if text := line.strip():
            yield number, text


def _refuse_code_fence(stream: TextIO) -> None:
    """In a table of one column, the closing one would pass for a row."""
    found = re.match(r"\s*```", stream.read(_PIECE_CHARACTERS))
    stream.seek(0)
    if found:
        line = found[0].count("\n") + 1
        raise UnreadableError(line, "is a Markdown code fence; remove it, and the closing one")


def _refuse_structure(number: int, line: str, is_first: bool, columns: Columns) -> None:
    """JSON or a table under a text file's name would be taken with its braces and keys."""
    record = _json_line(line) if line.startswith("{") else None
    if isinstance(record, dict) and (is_first or columns.are_met_by(list(record))):
        kind, suffix = "JSON", "jsonl"
    elif is_first and re.match(r'\[\s*\{\s*"|[\[{]$', line):
        kind, suffix = "JSON", "json"
    elif (
        is_first
        and re.fullmatch(r"\w+([\t,;]\w+)+", line)
        and columns.are_met_by(re.split("[\t,;]", line.lower()))
    ):
        kind, suffix = "a table's header", "csv"
    else:
        return
    raise UnreadableError(number, f"is {kind}, but this is read as text; name the file *.{suffix}")


def _json_line(line: str) -> Record | BadRowError:
    shape = 'each line must be one whole object, like {"text": "..."}'
    try:
        record = _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        return BadRowError(f"is not JSON ({getattr(error, 'msg', error)}); {shape}")
    if isinstance(record, dict):
        return record
    return BadRowError(f"is not an object; {shape}, or an array of them in a .json file")


def _spans_lines(stream: TextIO, suffix: str) -> bool:
    """Whether the file is an array, or objects that are printed over several lines each."""
    start = stream.read(_PIECE_CHARACTERS).lstrip("\ufeff \t\n")
    stream.seek(0)
    if suffix == ".json":
        return not re.match(r"\{.*\}[ \t]*(\n|$)", start)
    return bool(re.match(r"((//|#).*\n\s*)*[\[{][ \t]*\n", start))


class _JsonStream:
    """Feeds `json` a row at a time. `json.load` would hold a whole array in memory, and ijson
    knows no row's line, refuses NaN and turns half a character into a question mark."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._decode = stream, _DECODER.raw_decode
        self._text, self._at, self._line = "", 0, 1

    def records(self) -> Records:
        rows = itertools.count(1)
        while self._peek():
            if not self._take("["):
                yield self._record(next(rows))
                continue
            while not self._take("]"):
                yield self._record(next(rows))
                if not self._take(",") and self._peek() not in ("]", ""):
                    raise UnreadableError(self._line, "is not JSON (a comma is missing); add it")

    def _record(self, row: int) -> tuple[str, Record | BadRowError]:
        if not self._peek():
            raise UnreadableError(self._line, "ends before the array's ]; is the file cut short?")
        while True:
            try:
                value, end = self._decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                # Only more text tells a fault from a row that is not all here yet.
                if len(self._text) - self._at > MAX_LINE_CHARACTERS:
                    if error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16:
                        raise UnreadableError(self._line, TOO_LONG) from None
                elif self._read_more():
                    continue
                self._move_to(error.pos)
                message = f"is not JSON ({error.msg}, in row {row}); correct it"
                if self._text.startswith(("//", "/*", "#"), self._at):
                    message = "is not JSON, which has no comments; remove this one"
                raise UnreadableError(self._line, message) from None
            except (ValueError, RecursionError) as error:
                raise UnreadableError(self._line, f"is not JSON ({error}); correct it") from None
        place = f"line {self._line} (row {row})"
        self._move_to(end)
        if isinstance(value, dict):
            return place, value
        return place, BadRowError('is not an object; each row must be one, like {"text": "..."}')

    def _take(self, character: str) -> bool:
        if found := self._peek() == character:
            self._at += 1
        return found

    def _peek(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while True:
            space = _BETWEEN_VALUES.match(self._text, self._at)
            assert space
            self._move_to(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        if more := self._stream.read(max(_PIECE_CHARACTERS, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
            check_text(self._text, self._line)
        return bool(more)

"""Reads text, JSON and CSV files a record at a time, with the standard library alone."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from zerolab.training.contract.spec import JSON_LINES_SUFFIXES
from zerolab.training.data.formats import USED_KEYS, WANTED, BadRowError, Record, formats_of

Records = Iterator[tuple[str, Record | BadRowError]]
"""Each with its place, such as "line 3". A fault that cannot be read past is the last."""

MAX_LINE_CHARACTERS = 10_000_000

_TOO_LONG = f"has over {MAX_LINE_CHARACTERS} characters; split it"
_PIECE_CHARACTERS = 2**16
_HEADER_WITHIN_LINES = 20
# What UTF-16 has between letters, and what bytes become that are not UTF-8.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
# Files that were joined with `cat` have a byte-order mark at each seam.
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


class _UnreadableError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True)
class Columns:
    """What a table's header must have."""

    suffice: Callable[[list[str]], bool]
    used: Collection[str]
    wanted: str


_FOR_TRAINING = Columns(lambda names: bool(formats_of(dict.fromkeys(names))), USED_KEYS, WANTED)


def read_records(file: Path, columns: Columns = _FOR_TRAINING) -> Records:
    suffix = file.suffix.lower()
    with file.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
        try:
            if suffix in (".csv", ".tsv"):
                yield from _table(stream, columns)
            elif suffix not in JSON_LINES_SUFFIXES:
                yield from ((place, {"text": line}) for place, line in _filled_lines(stream))
            elif _spans_lines(stream, suffix):
                yield from _JsonStream(stream).records()
            else:
                yield from ((place, _json_line(line)) for place, line in _filled_lines(stream))
        except _UnreadableError as error:
            yield f"line {error.line}", BadRowError(str(error))


def _check_text(text: str, first_line: int) -> None:
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        if found[0] == "\0":
            raise _UnreadableError(line, "has a NUL, as UTF-16 has; save it as UTF-8, without any")
        raise _UnreadableError(line, "is not UTF-8 text; save it as UTF-8")


def _lines(stream: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise _UnreadableError(number, _TOO_LONG)
        _check_text(line, number)
        yield line.lstrip("\ufeff")


def _filled_lines(stream: TextIO) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(_lines(stream), 1):
        if text := line.strip():
            yield f"line {number}", text


def _json_line(line: str) -> Record | BadRowError:
    shape = 'each line must be one whole object, like {"text": "..."}'
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        return BadRowError(f"is not JSON ({getattr(error, 'msg', error)}); {shape}")
    if isinstance(record, dict):
        return record
    return BadRowError(f"is not an object; {shape}, or an array of them in a .json file")


def _spans_lines(stream: TextIO, suffix: str) -> bool:
    """Whether the file is an array, or objects that are printed over several lines each."""
    start = stream.read(_PIECE_CHARACTERS)
    stream.seek(0)
    opening = r"\[|\{[ \t]*\n" if suffix == ".json" else r"[\[{][ \t]*\n"
    return bool(re.match(rf"[\s\ufeff]*({opening})", start))


class _JsonStream:
    """`json.load` would hold a whole array in memory, and know no row's line."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._decode = stream, json.JSONDecoder().raw_decode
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
                    raise _UnreadableError(self._line, "is not JSON (a comma is missing); add it")

    def _record(self, row: int) -> tuple[str, Record | BadRowError]:
        if not self._peek():
            raise _UnreadableError(self._line, "ends before the array's ]; is the file cut short?")
        while True:
            try:
                value, end = self._decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                # Only more text tells a fault from a row that is not all here yet.
                if len(self._text) - self._at > MAX_LINE_CHARACTERS:
                    if error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16:
                        raise _UnreadableError(self._line, _TOO_LONG) from None
                elif self._read_more():
                    continue
                self._move_to(error.pos)
                message = f"is not JSON ({error.msg}, in row {row}); correct it"
                raise _UnreadableError(self._line, message) from None
            except (ValueError, RecursionError) as error:
                raise _UnreadableError(self._line, f"is not JSON ({error}); correct it") from None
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
            _check_text(self._text, self._line)
        return bool(more)


def _table(stream: TextIO, columns: Columns) -> Records:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = _lines(stream)
    if not (header := _header(lines, columns)):
        return
    header_line, written, delimiter, names = header
    # Elsewhere a space that starts a cell is meant: it may part a completion from its prompt.
    spaced = f"{delimiter} " in written
    # With one column, nothing shows the delimiter, and commas may stand without quotes.
    # No line that is read has this one.
    parting = delimiter if delimiter in written else "\udc80"
    reader = csv.reader(lines, delimiter=parting, skipinitialspace=spaced, strict=True)
    quoting = f'put "quotes" around a cell with {delimiter!r}, a quote or a line break in it'
    while True:
        line = header_line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            message = (
                f"has a quote that does not end its cell; {quoting}, and double its own quotes"
            )
            if "field limit" in str(error):
                message = f"has a quote that is never closed, or {_TOO_LONG}"
            raise _UnreadableError(line, message) from None
        if cells is None:
            return
        if not "".join(cells).strip() or (len(names) > 1 and _names(cells) == names):
            continue
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            message = f"has {len(cells)} cell(s), and the header {len(names)}; {quoting}"
            yield f"line {line}", BadRowError(message)
        else:
            yield f"line {line}", dict(zip(names, cells, strict=False))


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip().lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _header(lines: Iterator[str], columns: Columns) -> tuple[int, str, str, list[str]] | None:
    """Its line, text, delimiter and names. The names that we know tell it from a title above it,
    and tell which delimiter Excel took: that depends on the computer's language."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    first = None
    for number, line in itertools.islice(filled, _HEADER_WITHIN_LINES):
        first = first or (number, line.strip())
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            names = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            if columns.suffice(names):
                if twice := sorted(name for name in columns.used if names.count(name) > 1):
                    raise _UnreadableError(number, f'has two columns "{twice[0]}"; rename one')
                return number, line, delimiter, names
    if not first:
        return None
    message = f"is {first[1][:80]!r}, which lacks a column; name the columns {columns.wanted}"
    raise _UnreadableError(first[0], message)

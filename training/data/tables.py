"""Reads CSV and TSV files. `csv` parses them; this finds the header, and what `csv` lets pass."""

import csv
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from zerolab.training.data.columns import plain_name
from zerolab.training.data.lines import MAX_LINE_CHARACTERS, TOO_LONG, Records, UnreadableError
from zerolab.training.data.values import BadRowError

Note = Callable[[str, str], None]
"""Takes a row's place, and what the user should know of it."""

_HEADER_WITHIN_LINES = 20
_TITLE_LINES = 2
"""The most that a title has, where its shape does not tell it from a table's rows."""
_DELIMITERS = ",;\t|"
_NAME = re.compile(r"[^\W\d][\w .:/()#-]{0,39}")


@dataclass(frozen=True)
class Columns:
    """What a table's header must have."""

    suffice: Callable[[list[str]], bool]
    used: Callable[[list[str]], Collection[str]]
    """Those among the names that are read. Both raise BadRowError where names are ambiguous."""
    fix: str

    def are_met_by(self, names: list[str]) -> bool:
        try:
            return self.suffice(names)
        except BadRowError:
            return False


@dataclass(frozen=True)
class _Row:
    """One of the first, which may be the header."""

    line: int
    last_line: int
    names: list[str]
    delimiter: str

    @property
    def filled(self) -> list[str]:
        return list(filter(None, self.names))

    @property
    def has_only_names(self) -> bool:
        return all(map(_NAME.fullmatch, self.filled))


def table_records(lines: Iterator[str], columns: Columns, note: Note) -> Records:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    head = _head(lines)
    if not "".join(head).strip():
        return
    header = _header(head, columns)
    names, delimiter, written = header.names, header.delimiter, head[header.line - 1]
    for number, line in enumerate(head[: header.line - 1], 1):
        if line.strip(f"{_DELIMITERS} \n") and not line.startswith("sep="):
            note(f"line {number}", "skipped, above the header")
    # Elsewhere a space that starts a cell is meant: it may part a completion from its prompt.
    spaced = f"{delimiter} " in written
    # With one column, nothing shows the delimiter, and commas may stand without quotes.
    # No line that is read has this one.
    parting = delimiter if delimiter in written else "\udc80"
    body = itertools.chain(head[header.last_line :], lines)
    reader = csv.reader(body, delimiter=parting, skipinitialspace=spaced, strict=True)
    quoting = f'put "quotes" around a cell with {delimiter!r}, a quote or a line break in it'
    while True:
        start = header.last_line + reader.line_num + 1
        place = f"line {start}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            message = (
                f"has a quote that does not end its cell; {quoting}, and double its own quotes"
            )
            if "field limit" in str(error):
                message = f"has a quote that is never closed, or {TOO_LONG}"
            raise UnreadableError(start, message) from None
        if cells is None:
            return
        if not "".join(cells).strip() or (len(names) > 1 and _names(cells) == names):
            continue
        counts = f"has {len(cells)} cell(s), and the header {len(names)}"
        if "".join(cells[len(names) :]).strip():
            yield place, BadRowError(f"{counts}; {quoting}")
        elif len(cells) < len(names) and not columns.are_met_by(names[: len(cells)]):
            yield place, BadRowError(f"{counts}; add the missing ones, or {quoting}")
        elif (joined := _joins_rows(cells, parting)) and parting == "\t":
            message = f"has a quote that joins {joined} lines, each of which has a whole row's tabs"
            yield place, BadRowError(f"{message}; {quoting}, and double its own quotes")
        else:
            if joined:
                note(place, "read as one row, though each of its lines would be a whole row")
            yield place, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))


def _joins_rows(cells: list[str], delimiter: str) -> int:
    """How many lines the row has, if a stray quote may have made one row of them."""
    if len(cells) < 2 or not any("\n" in cell for cell in cells):
        return 0
    lines = [line for line in delimiter.join(cells).split("\n") if line.strip()]
    is_table = all(line.count(delimiter) == len(cells) - 1 for line in lines)
    return len(lines) if is_table and len(lines) > 1 else 0


def _head(lines: Iterator[str]) -> list[str]:
    head, filled = [], 0
    for line in lines:
        head.append(line)
        if (filled := filled + bool(line.strip())) > _HEADER_WITHIN_LINES:
            break
    return head


def _names(cells: list[str]) -> list[str]:
    names = [plain_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _rows(head: list[str], delimiter: str) -> list[_Row]:
    reader, rows, line = csv.reader(head, delimiter=delimiter, skipinitialspace=True), [], 1
    for cells in reader:
        if names := _names(cells):
            rows.append(_Row(line, reader.line_num, names, delimiter))
        line = reader.line_num + 1
    return rows


def _header(head: list[str], columns: Columns) -> _Row:
    """The names that we know show it, and its delimiter, which in Excel depends on the language."""
    delimiters = sorted(_DELIMITERS, key=lambda d: sum(d in line for line in head), reverse=True)
    found: list[_Row] = []
    faults: list[UnreadableError] = []
    for delimiter in delimiters:
        rows = _rows(head, delimiter)
        for index, row in enumerate(rows[:_HEADER_WITHIN_LINES]):
            # Under another delimiter than the file's, a line within a quoted cell looks like a row.
            if len(row.names) == 1 and index and delimiter != delimiters[0]:
                continue
            try:
                if _is_below_a_title(rows, index, columns) and columns.suffice(row.names):
                    found.append(row)
            except BadRowError as error:
                faults.append(UnreadableError(row.line, str(error)))
    if not found:
        line = next((row.line for row in _rows(head, delimiters[0])), 1)
        message = f"is {head[line - 1].strip()[:80]!r}, which has no known column; {columns.fix}"
        raise faults[0] if faults else UnreadableError(line, message)
    found.sort(
        key=lambda row: (row.line, -len(row.filled), row.delimiter not in head[row.line - 1])
    )
    first, wider = found[0], next((row for row in found if len(row.filled) > 1), None)
    # A title may be a column's name too.
    if len(first.names) == 1 and wider and wider.has_only_names:
        between = head[first.last_line : wider.line - 1]
        if sum(bool(line.strip(f"{_DELIMITERS} \n")) for line in between) < _TITLE_LINES:
            return wider
    return first


def _is_below_a_title(rows: list[_Row], index: int, columns: Columns) -> bool:
    """Or below nothing. If a row above it may be the header, this one is data."""
    row, above = rows[index], rows[:index]
    if not above:
        return True
    if len(row.names) == 1:
        if sum(len(each.filled) > 1 for each in above) > 1 or index > _TITLE_LINES:
            return False
        is_one_word = re.fullmatch(r"\w+", " ".join(above[0].names))
        return not is_one_word or (index == 1 and row.line > above[0].last_line + 1)
    if all(len(each.filled) == 1 for each in above):
        return row.has_only_names or all(len(below.names) > 1 for below in rows[index + 1 :][:1])
    if not row.has_only_names:
        return False
    if all(len(each.names) < len(row.names) for each in above):
        return True
    return index <= _TITLE_LINES and set(row.filled) == set(columns.used(row.names))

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
"""The most above a lone column's name, unless a blank line parts them from it."""
_DELIMITERS = ",;\t|"
_NAME = re.compile(r"[^\W\d][\w .:/()#-]{0,39}")


@dataclass(frozen=True)
class Columns:
    """What a table's header must have."""

    suffice: Callable[[list[str]], bool]
    used: Callable[[list[str]], Collection[str]]
    """Those among the names that are read. May raise BadRowError."""
    fix: str


@dataclass(frozen=True)
class _Row:
    """One of the first, which may be the header."""

    line: int
    last_line: int
    names: list[str]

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
    header, delimiter = _header(head, columns)
    names, written = header.names, head[header.line - 1]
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
        elif len(cells) < len(names) and not columns.suffice(names[: len(cells)]):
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
            rows.append(_Row(line, reader.line_num, names))
        line = reader.line_num + 1
    return rows


def _header(head: list[str], columns: Columns) -> tuple[_Row, str]:
    """And its delimiter, which in Excel depends on the computer's language.

    The names that we know show both, in a row that has nothing but a title above it.
    """
    delimiters = sorted(_DELIMITERS, key=lambda d: sum(d in line for line in head), reverse=True)
    found: list[tuple[_Row, str]] = []
    for delimiter in delimiters:
        rows = _rows(head, delimiter)
        for index, row in enumerate(rows[:_HEADER_WITHIN_LINES]):
            is_lone = len(row.names) == 1 and delimiter != delimiters[0] and index > 0
            try:
                if not is_lone and columns.suffice(row.names) and _is_header(rows, index, columns):
                    found.append((row, delimiter))
            except BadRowError as error:
                raise UnreadableError(row.line, str(error)) from None
    if not found:
        first = next(iter(_rows(head, delimiters[0])), _Row(1, 1, []))
        written = head[first.line - 1].strip()[:80]
        raise UnreadableError(
            first.line, f"is {written!r}, which has no known column; {columns.fix}"
        )
    found.sort(
        key=lambda each: (each[0].line, -len(each[0].filled), each[1] not in head[each[0].line - 1])
    )
    first, wider = found[0][0], [each for each in found if len(each[0].filled) > 1]
    # A title may be a column's name too.
    if len(first.filled) == 1 and wider and wider[0][0].has_only_names:
        between = head[first.last_line : wider[0][0].line - 1]
        if sum(bool(line.strip(f"{_DELIMITERS} \n")) for line in between) < _TITLE_LINES:
            return wider[0]
    return found[0]


def _is_header(rows: list[_Row], index: int, columns: Columns) -> bool:
    """Whether the rows above it are a title. If one may be the header, this row is data."""
    row, above = rows[index], rows[:index]
    if not above:
        return True
    if len(row.names) == 1:
        is_parted = row.line > above[-1].last_line + 1
        is_title = not re.fullmatch(r"\w+", "".join(above[0].names)) and index <= _TITLE_LINES
        is_table = sum(len(each.filled) > 1 for each in above) > 1
        return not is_table and (is_parted or is_title)
    if all(len(each.filled) == 1 for each in above):
        return row.has_only_names or all(len(below.names) > 1 for below in rows[index + 1 :][:1])
    is_wider = all(len(each.names) < len(row.names) for each in above)
    is_known = set(row.filled) == set(columns.used(row.names))
    return row.has_only_names and (is_wider or (is_known and index <= _TITLE_LINES))

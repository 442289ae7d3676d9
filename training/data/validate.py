"""Checks the rows of data. Needs no torch or numpy, so a file can be checked before upload."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from zerolab.training.contract.data_settings import DataEntry
from zerolab.training.contract.results import DROP_REASONS
from zerolab.training.contract.settings import MethodName
from zerolab.training.contract.spec import JSON_LINES_SUFFIXES
from zerolab.training.data.columns import ColumnNames
from zerolab.training.data.formats import (
    WANTED,
    Example,
    Fields,
    example_of,
    formats_of,
    refuse_preferences,
)
from zerolab.training.data.lines import Records
from zerolab.training.data.preferences import Preference, SameAnswersError, preference_of
from zerolab.training.data.readers import read_records
from zerolab.training.data.tables import Columns
from zerolab.training.data.values import (
    MAP_COLUMNS,
    BadRowError,
    EmptyRowError,
    MaskedRowError,
    Record,
    is_filled,
    lacks,
    shown,
)
from zerolab.training.errors import RunError

MAX_FAULTS = 10
_EXAMPLES = 5
_MOST_NAMES = 30
_ANSWER_KEYS = ("completion", "output")
_PARQUET_MARK = b"PAR1"


@dataclass
class Tally:
    """Rows to which one thing happened."""

    count: int = 0
    places: list[str] = field(default_factory=list)
    """Of the first few."""

    def add(self, place: str) -> None:
        self.count += 1
        if len(self.places) < _EXAMPLES:
            self.places.append(place)

    def __str__(self) -> str:
        return ", ".join(self.places) + (", ..." if self.count > len(self.places) else "")


class Reading:
    """One pass over some data, which gathers what is wrong with it and what became of its rows."""

    def __init__(self, name: str, entry: DataEntry, method: MethodName = "sft") -> None:
        self.name, self.format, self._is_given = name, entry.format, bool(entry.format)
        self._method = method
        self.names = ColumnNames(entry.columns)
        self.rows_read = 0
        self.dropped: dict[str, Tally] = defaultdict(Tally)
        """By the keys of DROP_REASONS."""
        self._notes: dict[str, Tally] = defaultdict(Tally)
        self._remarks: list[str] = []
        self._unread: dict[str, None] = {}
        self._keys_found: set[str] = set()
        self._faults: dict[str, Tally] = defaultdict(Tally)

    def text_records(self, file: Path) -> Records:
        columns = Columns(
            self._suffice,
            lambda names: self.names.of(names).values(),
            f"name the columns {WANTED}, or {MAP_COLUMNS}",
        )
        return read_records(file, columns, self.note, plain=self._is_given)

    def _suffice(self, names: list[str]) -> bool:
        keys = self.names.of(names)
        return bool(formats_of(dict.fromkeys(keys))) or {"chosen", "rejected"} <= keys.keys()

    def examples(self, records: Records) -> Iterator[tuple[str, Example | Preference]]:
        """The good rows with their places. Raises at the end if there were bad ones, or none."""
        found = False
        try:
            for place, record in records:
                self.rows_read += 1
                try:
                    example = self._example(record)
                except EmptyRowError as error:
                    self._note_empty(place, error)
                except MaskedRowError:
                    self.dropped["masked"].add(place)
                except SameAnswersError:
                    self.dropped["same_answers"].add(place)
                except BadRowError as error:
                    self.fault(place, error)
                else:
                    found = True
                    yield place, example
        except OSError as error:
            raise unreadable(self.name, error) from None
        if self._faults:
            raise self._error()
        if not found:
            raise RunError(f"{self.name} has no rows{self._but()}")
        self._check_mapping()

    def _example(self, record: Record | BadRowError) -> Example | Preference:
        if isinstance(record, BadRowError):
            raise record
        names, row = self.names.of(record), Fields(self.names.renamed(record))
        self._keys_found.update(names)
        example: Example | Preference
        if self._method == "sft":
            example = self._supervised(record, row)
        else:
            example = preference_of(row, self._method, self.format)
        read = {theirs for ours, theirs in names.items() if ours in row.read}
        if len(self._unread) < _MOST_NAMES:
            unread = (name for name in record if name not in read and is_filled(record[name]))
            self._unread |= dict.fromkeys(unread)
        return example

    def _supervised(self, record: Record, row: Fields) -> Example:
        refuse_preferences(row.record)
        if not self.format and (fitting := formats_of(row.record)):
            self.format = fitting[0]
            if other := next((each for each in fitting if each != self.format), None):
                self._remarks.append(f"its keys fit another format too, data_format: {other}")
        if not self.format:
            raise lacks(record, WANTED)
        return example_of(row, self.format, self._is_given)

    def _check_mapping(self) -> None:
        for ours, theirs in self.names.mapped.items():
            if not self._keys_found & {ours, *(_ANSWER_KEYS if ours in _ANSWER_KEYS else ())}:
                raise RunError(
                    f'{self.name} has no column "{theirs}", which columns names for {ours}; '
                    "correct the name"
                )

    def note(self, place: str, what: str) -> None:
        """`what` follows a count of rows."""
        if what in self._notes or len(self._notes) < _MOST_NAMES:
            self._notes[what].add(place)
        else:
            self._notes["with other parts left out"].add(place)

    def notes(self) -> list[str]:
        names = ", ".join(shown(name[:38]) for name in list(self._unread)[:_MOST_NAMES])
        tallies = {f"dropped, {DROP_REASONS[key]}": rows for key, rows in self.dropped.items()}
        return [
            *self._remarks,
            *([f"columns that are not read: {names}"] if names else []),
            *(f"{rows.count:,} {what}: {rows}" for what, rows in (tallies | self._notes).items()),
        ]

    def fault(self, place: str, error: BadRowError) -> None:
        self._faults[str(error)].add(place)
        if self._fault_count == MAX_FAULTS:
            raise self._error()

    @property
    def _fault_count(self) -> int:
        return sum(rows.count for rows in self._faults.values())

    def _note_empty(self, place: str, error: EmptyRowError) -> None:
        # In a table, an empty text is a blank line. In JSON, a program has written it by mistake.
        if self.format == "text" and self.name.lower().endswith(JSON_LINES_SUFFIXES):
            self.fault(place, BadRowError(f"{error}; give it text, or remove it"))
        else:
            self.dropped["empty"].add(place)

    def _but(self) -> str:
        parts = [f"{rows.count} {DROP_REASONS[key]} ({rows})" for key, rows in self.dropped.items()]
        return f" but {' and '.join(parts)}" if parts else ""

    def _error(self) -> RunError:
        """Rows with the same fault share a line."""
        lines = [f"{rows}, {message}" for message, rows in self._faults.items()]
        if (count := self._fault_count) == 1:
            return RunError(f"{self.name}, {lines[0]}")
        more = " or more" if count == MAX_FAULTS else ""
        return RunError("\n  ".join([f"{self.name} has {count}{more} bad rows", *lines]))


def unreadable(name: object, error: OSError) -> RunError:
    return RunError(f"cannot read the data file {name}: {error.strerror or error}")


def is_parquet(file: Path) -> bool:
    return file.suffix.lower() == ".parquet"


def check_file(file: Path, entry: DataEntry, method: MethodName = "sft") -> None:
    """Everything that can be checked without a tokenizer, and without pyarrow."""
    if not is_parquet(file):
        reading = Reading(str(file), entry, method)
        for _ in reading.examples(reading.text_records(file)):
            pass
        return
    try:
        with file.open("rb") as stream:
            start = stream.read(len(_PARQUET_MARK))
            stream.seek(-len(start), os.SEEK_END)
            whole = start == stream.read() == _PARQUET_MARK
    except OSError as error:
        raise unreadable(file, error) from None
    if not whole:
        raise RunError(f"{file} is not Parquet, or is cut short; copy or export it again")

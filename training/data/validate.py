"""Checks the rows of data. Needs no torch or numpy, so a file can be checked before upload."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from zerolab.training.contract.settings import DataFormat
from zerolab.training.contract.spec import JSON_LINES_SUFFIXES
from zerolab.training.data.formats import (
    BadRowError,
    EmptyRowError,
    Example,
    example_of,
    formats_of,
)
from zerolab.training.data.readers import MAX_LINE_CHARACTERS as MAX_LINE_CHARACTERS
from zerolab.training.data.readers import Records, read_records
from zerolab.training.errors import RunError

MAX_FAULTS = 10
_EXAMPLES = 5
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
    """One pass over some data, which gathers what is wrong with it."""

    def __init__(self, name: str, data_format: DataFormat | None) -> None:
        self.name, self.format = name, data_format
        self.also_fits: DataFormat | None = None
        """Another format whose keys the first row has, if the format was not given."""
        self.empty = Tally()
        self._faults: list[str] = []

    def examples(self, records: Records) -> Iterator[tuple[str, Example]]:
        """The good rows with their places. Raises at the end if there were bad ones, or none."""
        found = False
        try:
            for place, record in records:
                try:
                    if isinstance(record, BadRowError):
                        raise record
                    if not self.format and (fitting := formats_of(record)):
                        self.format = fitting[0]
                        self.also_fits = next((f for f in fitting if f != self.format), None)
                    example = example_of(record, self.format)
                except EmptyRowError as error:
                    self._note_empty(place, error)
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
            empty = f" but {self.empty.count} with no text or no answer ({self.empty})"
            raise RunError(f"{self.name} has no rows{empty if self.empty.count else ''}")

    def fault(self, place: str, error: BadRowError) -> None:
        self._faults.append(f"{place}, {error}")
        if len(self._faults) == MAX_FAULTS:
            raise self._error()

    def _note_empty(self, place: str, error: EmptyRowError) -> None:
        # In a table, an empty text is a blank line. In JSON, a program has written it by mistake.
        if self.format == "text" and self.name.lower().endswith(JSON_LINES_SUFFIXES):
            self.fault(place, BadRowError(f"{error}; give it text, or remove it"))
        else:
            self.empty.add(place)

    def _error(self) -> RunError:
        if (count := len(self._faults)) == 1:
            return RunError(f"{self.name}, {self._faults[0]}")
        heading = f"{self.name} has {count}{' or more' * (count == MAX_FAULTS)} bad rows"
        return RunError("\n  ".join([heading, *self._faults]))


def unreadable(name: object, error: OSError) -> RunError:
    return RunError(f"cannot read the data file {name}: {error.strerror or error}")


def is_parquet(file: Path) -> bool:
    return file.suffix.lower() == ".parquet"


def check_file(file: Path, data_format: DataFormat | None) -> None:
    """Everything that can be checked without a tokenizer, and without pyarrow."""
    if not is_parquet(file):
        for _ in Reading(str(file), data_format).examples(read_records(file)):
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

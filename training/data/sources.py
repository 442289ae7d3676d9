"""Where a run's rows come from: a file, or a data set on the hub at one commit."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from zerolab.training.contract.data_settings import DataEntry, data_paths
from zerolab.training.contract.jobs import Train
from zerolab.training.data import arrow_readers
from zerolab.training.data.hub_names import hub_name
from zerolab.training.data.lines import Records
from zerolab.training.data.validate import Reading, is_parquet, unreadable
from zerolab.training.errors import RunError


@dataclass(frozen=True)
class Source:
    name: str
    entry: DataEntry
    """As the run has it."""
    identity: list[str | None]
    """Whatever decides its records."""
    records: Callable[[Reading, Path], Records]
    """Also takes a folder for temporary files."""


def _file_source(file: Path, entry: DataEntry) -> Source:
    try:
        before = _state(file)
        with file.open("rb") as stream:
            content = hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(file, error) from None

    def records(reading: Reading, _scratch: Path) -> Records:
        if is_parquet(file):
            yield from arrow_readers.parquet_records(file, reading.names)
        else:
            yield from reading.text_records(file)
        if _state(file) != before:  # its tokens would be cached as those of other content
            raise RunError(f"{file} changed while it was read; train when it is finished")

    return Source(str(file), entry, [content, file.suffix.lower()], records)


def _state(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def source_of(
    path: str, entry: DataEntry, run: Train, held_out: bool, commits: dict[str, str]
) -> Source:
    """`commits` has those that this run has read before, by name, and gains any new one."""
    if not (name := hub_name(path)):
        return _file_source(Path(path), entry)
    trained = {found.repository for found in map(hub_name, data_paths(run.data)) if found}
    subset = entry.subset or (
        run.data_subset if name.repository in trained or not trained else None
    )
    split = name.split or (None if held_out else run.data_split)
    key = f"{name.repository}@{name.revision or 'main'}"
    commit = commits[key] = commits.get(key) or arrow_readers.hub_commit(name)

    def records(reading: Reading, scratch: Path) -> Records:
        return arrow_readers.hub_records(
            name.repository, commit, subset, split, reading.names, scratch
        )

    identity = [name.repository, commit, subset, split]
    return Source(f"{name.repository}@{commit}", entry, identity, records)

"""Where a run's rows come from: a file, or a data set on the hub at one commit."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from zerolab.training.contract.jobs import Train
from zerolab.training.data import arrow_readers
from zerolab.training.data.hub_names import hub_name
from zerolab.training.data.readers import Records, read_records
from zerolab.training.data.validate import is_parquet, unreadable
from zerolab.training.errors import RunError


@dataclass(frozen=True)
class Source:
    name: str
    identity: list[str | None]
    """Whatever decides its records."""
    records: Callable[[Path], Records]
    """Takes a folder for temporary files."""


def file_records(file: Path) -> Records:
    return arrow_readers.parquet_records(file) if is_parquet(file) else read_records(file)


def file_source(file: Path) -> Source:
    try:
        before = _state(file)
        with file.open("rb") as stream:
            content = hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(file, error) from None

    def records(_scratch: Path) -> Records:
        yield from file_records(file)
        if _state(file) != before:  # its tokens would be cached as those of other content
            raise RunError(f"{file} changed while it was read; train when it is finished")

    return Source(str(file), [content, file.suffix.lower()], records)


def _state(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def source_of(path: str, run: Train, held_out: bool, commits: dict[str, str]) -> Source:
    """`commits` has those that this run has read before, by name, and gains any new one."""
    if not (name := hub_name(path)):
        return file_source(Path(path))
    trained = hub_name(run.data)
    subset = run.data_subset if not trained or trained.repository == name.repository else None
    split = name.split if held_out else run.data_split
    key = f"{name.repository}@{name.revision or 'main'}"
    commit = commits[key] = commits.get(key) or arrow_readers.hub_commit(name)
    return Source(
        f"{name.repository}@{commit}",
        [name.repository, commit, subset, split],
        lambda scratch: arrow_readers.hub_records(name.repository, commit, subset, split, scratch),
    )

"""Tokenised rows on disk, and the cache in which submissions share them."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

# int32s. A token that is not learned is written as ~id, but for a row's first, which never is.
_TOKENS = "tokens"
# int64s: where each row starts, and where the last one ends.
_OFFSETS = "offsets"
_SUMMARY = "summary.json"
_DRAFT = ".partial-"
_ABANDONED_S = 24 * 3600


@dataclass(frozen=True)
class Row:
    ids: NDArray[np.int32]
    learned: NDArray[np.bool_]
    """For each token, whether predicting it counts in the loss. The first never does."""


class Summary(BaseModel):
    rows: int = 0
    tokens: int = 0
    learned: int = 0
    digest: str = ""
    cut: int = 0
    remarks: list[str] = []
    """For the log of every submission that uses these rows."""

    def write(self, folder: Path) -> None:
        with (folder / _SUMMARY).open("w", encoding="utf-8") as stream:
            stream.write(self.model_dump_json())
            _flush(stream)

    @classmethod
    def read(cls, folder: Path) -> "Summary":
        return cls.model_validate_json((folder / _SUMMARY).read_bytes())


def write_rows(rows: Iterable[Row], folder: Path) -> Summary:
    count = total = learned = 0
    digest = hashlib.sha256()
    with (folder / _TOKENS).open("wb") as tokens, (folder / _OFFSETS).open("wb") as offsets:
        offsets.write(bytes(8))
        for row in rows:
            stored = np.where(row.learned, row.ids, ~row.ids).astype("<i4")
            stored[:1] = row.ids[:1]
            count, total = count + 1, total + len(stored)
            learned += int(np.count_nonzero(row.learned))
            data, end = stored.tobytes(), total.to_bytes(8, "little")
            tokens.write(data)
            offsets.write(end)
            digest.update(end + data)
        _flush(tokens)
        _flush(offsets)
    return Summary(rows=count, tokens=total, learned=learned, digest=digest.hexdigest())


def _flush(stream: Any) -> None:
    stream.flush()
    os.fsync(stream.fileno())


class Rows(Sequence[Row]):
    """Read when asked for. A mapped file would add each page that is read to resident memory."""

    def __init__(self, folder: Path, chosen: NDArray[Any] | None = None) -> None:
        self._folder, self._chosen = folder, chosen
        self._tokens, self._offsets = self._open(_TOKENS), self._open(_OFFSETS)
        self._count = os.fstat(self._offsets).st_size // 8 - 1 if chosen is None else len(chosen)

    def _open(self, name: str) -> int:
        descriptor = os.open(self._folder / name, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def __len__(self) -> int:
        return self._count

    def lengths(self) -> NDArray[np.int64]:
        lengths = np.diff(np.fromfile(self._folder / _OFFSETS, "<i8"))
        return lengths if self._chosen is None else lengths[self._chosen]

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self[each] for each in range(self._count)[index]]
        place = range(self._count)[index]
        place = place if self._chosen is None else int(self._chosen[place])
        start, end = np.frombuffer(os.pread(self._offsets, 16, 8 * place), "<i8").tolist()
        data = os.pread(self._tokens, 4 * (end - start), 4 * start)
        stored = np.frombuffer(data, "<i4", end - start)
        learned = stored >= 0
        ids = np.where(learned, stored, ~stored)
        learned[:1] = False
        return Row(ids, learned)


def cached(entry: Path, fill: Callable[[Path], None]) -> bool:
    """Has `fill` write the folder `entry`, unless it is there. Returns whether it was.

    It appears only when whole. Jobs that race each do the work: a lock would outlive a dead node.
    """
    if _is_whole(entry):
        return True
    entry.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(entry.parent)
    with tempfile.TemporaryDirectory(
        dir=entry.parent, prefix=_DRAFT, ignore_cleanup_errors=True
    ) as work:
        (draft := Path(work, "new")).mkdir()
        fill(draft)
        if entry.exists() and not _is_whole(entry):
            with contextlib.suppress(FileNotFoundError):
                entry.rename(Path(work, "damaged"))
        try:
            draft.rename(entry)
        except OSError:
            if not _is_whole(entry):  # or another job was quicker
                raise
    return False


def _is_whole(entry: Path) -> bool:
    try:
        summary = Summary.read(entry)
        sizes = [(entry / name).stat().st_size for name in (_TOKENS, _OFFSETS)]
    except (FileNotFoundError, ValueError):
        return False
    return sizes == [4 * summary.tokens, 8 * (summary.rows + 1)]


def _remove_abandoned(cache: Path) -> None:
    """What killed jobs left."""
    for draft in cache.glob(f"{_DRAFT}*"):
        with contextlib.suppress(OSError):  # its job has just finished
            written = max(path.stat().st_mtime for path in (draft, *draft.glob("*/*")))
            if written < time.time() - _ABANDONED_S:
                shutil.rmtree(draft)

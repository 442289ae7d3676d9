"""Tokenised rows on disk, and the cache in which submissions share them."""

import bisect
import contextlib
import hashlib
import itertools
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

from zerolab.training.contract.results import RowCounts

# int32s. A token that is not learned is written as ~id. A row's first never is, so there ~id marks
# a rejected answer.
_TOKENS = "tokens"
# int64s: where each row starts, and where the last one ends.
_OFFSETS = "offsets"
# uint64s: for each row, a hash of its example's first row. The lowest bit says whether it is that.
_KEYS = "keys"
_SUMMARY = "summary.json"
_DRAFT = ".partial-"
_ABANDONED_S = 24 * 3600


@dataclass(frozen=True)
class Row:
    ids: NDArray[np.int32]
    learned: NDArray[np.bool_]
    """For each token, whether predicting it counts in the loss. The first never does."""
    is_rejected: bool = False
    """Of preference data. A pair's rejected row follows its chosen one."""


class Summary(BaseModel):
    rows: int = 0
    tokens: int = 0
    learned: int = 0
    rejected: int = 0
    is_text: bool = False
    """Whether its rows are plain text, with no prompts."""
    digest: str = ""
    remarks: list[str] = []
    """For every submission that uses these rows."""
    counts: RowCounts | None = None
    lengths: dict[int, int] = {}
    """How many examples have each length, before `long_rows` is applied."""
    controls: list[int] | None = None
    """The control tokens that the rows have."""
    stops: list[int] = []
    """The tokens that end their answers."""

    def write(self, folder: Path) -> None:
        with (folder / _SUMMARY).open("w", encoding="utf-8") as stream:
            stream.write(self.model_dump_json())
            _flush(stream)

    @classmethod
    def read(cls, folder: Path) -> "Summary":
        return cls.model_validate_json((folder / _SUMMARY).read_bytes())


def write_rows(
    examples: Iterable[Iterable[Row]], folder: Path, controls: Sequence[int] = ()
) -> Summary:
    """Takes the rows of each example. The summary says which of `controls` they have."""
    count = total = learned = rejected = 0
    digest, unseen = hashlib.sha256(), set(controls)
    with contextlib.ExitStack() as stack:
        streams = tokens, offsets, keys = [
            stack.enter_context((folder / name).open("wb")) for name in (_TOKENS, _OFFSETS, _KEYS)
        ]
        offsets.write(bytes(8))
        for rows in examples:
            key = None
            for row in rows:
                stored = np.where(row.learned, row.ids, ~row.ids).astype("<i4")
                stored[:1] = ~row.ids[:1] if row.is_rejected else row.ids[:1]
                rejected += row.is_rejected
                count, total = count + 1, total + len(stored)
                learned += int(np.count_nonzero(row.learned))
                unseen.difference_update(row.ids.tolist())
                data, end = stored.tobytes(), total.to_bytes(8, "little")
                is_first = key is None
                key = key or int.from_bytes(hashlib.sha256(row.ids.tobytes()).digest()[:8]) & ~1
                tokens.write(data)
                offsets.write(end)
                keys.write((key | is_first).to_bytes(8, "little"))
                digest.update(end + data)
        for stream in streams:
            _flush(stream)
    return Summary(
        rows=count,
        tokens=total,
        learned=learned,
        rejected=rejected,
        digest=digest.hexdigest(),
        controls=sorted(set(controls) - unseen),
    )


def has_keys(entry: Path) -> bool:
    return (entry / _KEYS).exists()


def read_keys(entry: Path) -> NDArray[np.uint64]:
    """For each row, what identifies its example. In an entry of 0.1.0, every row is its own."""
    if not has_keys(entry):
        return np.arange(Summary.read(entry).rows, dtype=np.uint64)
    return np.fromfile(entry / _KEYS, np.uint64) >> np.uint64(1)


def first_rows(entry: Path) -> NDArray[np.bool_]:
    return np.array(np.fromfile(entry / _KEYS, np.uint64) & 1, np.bool_)


def _flush(stream: Any) -> None:
    stream.flush()
    os.fsync(stream.fileno())


class Rows(Sequence[Row]):
    """Read when asked for. A mapped file would add each page that is read to resident memory."""

    def __init__(self, entries: Sequence[Path], chosen: NDArray[Any] | None = None) -> None:
        """`chosen` is sorted, and counts through all the entries."""
        self._entries, self._chosen = entries, chosen
        self._files = [(self._open(e / _TOKENS), self._open(e / _OFFSETS)) for e in entries]
        sizes = (os.fstat(offsets).st_size // 8 - 1 for _, offsets in self._files)
        self._starts = [0, *itertools.accumulate(sizes)]
        self._count = self._starts[-1] if chosen is None else len(chosen)

    def _open(self, file: Path) -> int:
        descriptor = os.open(file, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def counts(self) -> list[int]:
        """How many rows come from each entry."""
        starts = self._starts if self._chosen is None else self._chosen.searchsorted(self._starts)
        return [int(count) for count in np.diff(starts)]

    @property
    def identity(self) -> list[str]:
        chosen = b"" if self._chosen is None else self._chosen.tobytes()
        digests = [Summary.read(entry).digest for entry in self._entries]
        return [*digests, hashlib.sha256(chosen).hexdigest()]

    def __len__(self) -> int:
        return self._count

    def lengths(self) -> NDArray[np.int64]:
        each = [np.diff(np.fromfile(entry / _OFFSETS, "<i8")) for entry in self._entries]
        lengths = np.concatenate(each)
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
        entry = bisect.bisect(self._starts, place) - 1
        (tokens, offsets), place = self._files[entry], place - self._starts[entry]
        start, end = np.frombuffer(os.pread(offsets, 16, 8 * place), "<i8").tolist()
        data = os.pread(tokens, 4 * (end - start), 4 * start)
        stored = np.frombuffer(data, "<i4", end - start)
        learned = stored >= 0
        ids = np.where(learned, stored, ~stored)
        learned[:1] = False
        return Row(ids, learned, bool(stored[0] < 0))


def cached(entry: Path, fill: Callable[[Path], None]) -> bool:
    """Has `fill` write the folder `entry`, unless it is there. Returns whether it was.

    It appears only when whole. Jobs that race each do the work: a lock would outlive a dead node.
    """
    if is_whole(entry):
        return True
    entry.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(entry.parent)
    with tempfile.TemporaryDirectory(
        dir=entry.parent, prefix=_DRAFT, ignore_cleanup_errors=True
    ) as work:
        (draft := Path(work, "new")).mkdir()
        fill(draft)
        if entry.exists() and not is_whole(entry):
            with contextlib.suppress(FileNotFoundError):
                entry.rename(Path(work, "damaged"))
        try:
            draft.rename(entry)
        except OSError:
            if not is_whole(entry):  # or another job was quicker
                raise
    return False


def is_whole(entry: Path) -> bool:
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

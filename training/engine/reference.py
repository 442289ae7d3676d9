"""The reference model's log-probabilities, for DPO and KTO.

The reference is the model before its first step. So they are taken before a checkpoint is restored,
and kept on disk, and no second model is ever loaded.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import overload

import numpy as np
import torch

from zerolab.training.contract.folder import REFERENCE_FOLDER
from zerolab.training.contract.records import Submission
from zerolab.training.data.groups import Group, Groups
from zerolab.training.data.tokenizer import digest_of
from zerolab.training.engine.ranks import from_first, is_first
from zerolab.training.methods.base import LogProbs

_SAVE_EVERY_S = 60
_SCORED_ROWS = 2


class WithReference(Sequence[Group]):
    """Every rank must make one, and fill it."""

    def __init__(self, groups: Groups, submission: Submission) -> None:
        self._groups = groups
        name = f"{digest_of(groups.identity)[:32]}.npy"
        folders = filter(None, (submission.folder, submission.resumes))
        self._file, *earlier = (Path(folder, REFERENCE_FOLDER, name) for folder in folders)
        values = np.full((len(groups), _SCORED_ROWS), np.nan, np.float32)
        if is_first() and (found := next(filter(Path.exists, [self._file, *earlier]), None)):
            values = np.load(found)
        self._values = from_first(values)

    def fill(self, batches: Iterable[Sequence[int]], log_probs: LogProbs, what: str) -> None:
        """Scores those groups of `batches` that have no values yet."""
        started = saved = time.monotonic()
        count = 0
        for numbers in self._unknown(batches):
            rows = [row for number in numbers for row in self._groups[number].scored]
            found = torch.tensor(log_probs(rows)).view(-1, _SCORED_ROWS)
            # A model that gives no numbers is left for the first step's loss to show.
            self._values[numbers] = found.nan_to_num(-torch.inf, neginf=-torch.inf).numpy()
            count += len(numbers)
            if time.monotonic() > saved + _SAVE_EVERY_S:
                self._save(f"{count:,} {what} examples so far")
                saved = time.monotonic()
        seconds = time.monotonic() - started
        self._save(f"{count:,} {what} examples in {seconds:.1f} s" if count else "")

    def _unknown(self, batches: Iterable[Sequence[int]]) -> Iterator[list[int]]:
        left = int(np.isnan(self._values[:, 0]).sum())
        for batch in batches:
            if not left:
                return
            if numbers := [n for n in dict.fromkeys(batch) if np.isnan(self._values[n, 0])]:
                left -= len(numbers)
                yield numbers

    def _save(self, scored: str) -> None:
        if not is_first():
            return
        if scored:
            print(f"the reference model has scored {scored}", flush=True)
        self._file.parent.mkdir(exist_ok=True)
        np.save(draft := self._file.with_name(f".partial-{self._file.name}"), self._values)
        draft.replace(self._file)

    def attached(self, groups: Iterable[Group]) -> list[Group]:
        return [replace(g, reference=tuple(self._values[g.number].tolist())) for g in groups]

    def __len__(self) -> int:
        return len(self._groups)

    @overload
    def __getitem__(self, index: int) -> Group: ...
    @overload
    def __getitem__(self, index: slice) -> list[Group]: ...
    def __getitem__(self, index: int | slice) -> Group | list[Group]:
        if isinstance(index, slice):
            return self.attached(self._groups[index])
        return self.attached([self._groups[index]])[0]

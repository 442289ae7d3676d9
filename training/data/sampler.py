"""Which examples make up each step, and which are held out."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zerolab.training.contract.jobs import Train
from zerolab.training.data.groups import Group, Groups
from zerolab.training.data.held_out import Division, shuffled
from zerolab.training.data.prepared import Prepared
from zerolab.training.data.token_files import Rows


class Sampler:
    """The order depends on the seed, and never on how a batch is split over ranks."""

    def __init__(self, folder: Path, run: Train, global_batch: int) -> None:
        prepared, division = Prepared.read(folder), Division.read(folder)
        held_out = Rows([])
        if prepared.evaluated:
            held_out = Rows([prepared.evaluated], division.held_out)
        elif division.held_out is not None:
            held_out = Rows(prepared.trained, division.held_out)
        self.trained = Groups(Rows(prepared.trained, division.trained), run, global_batch)
        self.held_out = Groups(held_out, run, global_batch)
        self._seed, self._batch = run.seed, global_batch
        self._counts = self.trained.counts()
        # How many of each entry's examples an epoch has.
        self._shares = [
            count and max(1, round(count * entry.weight))
            for count, entry in zip(self._counts, run.inputs.data, strict=False)
        ]
        self._epoch = sum(self._shares)
        self._end = run.steps * global_batch if run.steps else run.epochs * self._epoch
        self.steps: int = math.ceil(self._end / global_batch)
        self._order = functools.lru_cache(2)(self._order_of)

    def batch(self, step: int) -> list[Group]:
        return [self.trained[number] for number in self.numbers(step)]

    def numbers(self, step: int) -> list[int]:
        """Steps count from 1. Only the last one of a run by epochs can be short."""
        positions = range((step - 1) * self._batch, min(step * self._batch, self._end))
        in_epochs = (divmod(position, self._epoch) for position in positions)
        return [int(self._order(epoch)[index]) for epoch, index in in_epochs]

    def _order_of(self, epoch: int) -> NDArray[Any]:
        order = shuffled(self._epoch, [self._seed, epoch])
        if self._shares == self._counts:
            return order
        # Each epoch goes on in an entry where the last one stopped, so all rows get their turn.
        parts, first = [], 0
        for count, share in zip(self._counts, self._shares, strict=True):
            if count:
                cycle = shuffled(count, np.random.SeedSequence(self._seed, spawn_key=[1]))
                taken = cycle[np.arange(epoch * share, (epoch + 1) * share) % count]
                parts.append(first + taken.astype(np.min_scalar_type(len(self.trained))))
            first += count
        chosen: NDArray[Any] = np.concatenate(parts)[order]
        return chosen

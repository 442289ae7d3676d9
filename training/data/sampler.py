"""Which rows make up each step, and which are held out."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zerolab.training.contract.jobs import Train
from zerolab.training.data.preparation import Prepared, held_out_count
from zerolab.training.data.token_files import Row as Row
from zerolab.training.data.token_files import Rows


def _shuffled(count: int, seed: Any) -> NDArray[Any]:
    """numpy's `permutation`, in half the memory or less."""
    order = np.arange(count, dtype=np.min_scalar_type(count))
    np.random.default_rng(seed).shuffle(order)
    return order


class Sampler:
    """The order depends on the seed, and never on how a batch is split over ranks."""

    def __init__(self, folder: Path, run: Train, global_batch: int) -> None:
        prepared = Prepared.read(folder)
        trained = prepared.trained
        self._rows = Rows(trained)
        self.held_out: Sequence[Row] = ()
        if prepared.evaluated:
            self.held_out = Rows(prepared.evaluated)
        elif held := held_out_count(len(self._rows), run):
            # A stream of its own, apart from each epoch's.
            order = _shuffled(len(self._rows), np.random.SeedSequence(run.seed, spawn_key=[0]))
            self.held_out = Rows(trained, np.sort(order[:held]))
            self._rows = Rows(trained, np.sort(order[held:]))
        count = len(self._rows)
        self._batch = global_batch
        self._end = run.steps * global_batch if run.steps else run.epochs * count
        self.steps: int = math.ceil(self._end / global_batch)
        self._order = functools.lru_cache(2)(lambda epoch: _shuffled(count, [run.seed, epoch]))

    def longest_row(self) -> Row:
        return self._rows[int(self._rows.lengths().argmax())]

    def batch(self, step: int) -> list[Row]:
        """Steps count from 1. Only the last one of a run by epochs can be short."""
        positions = range((step - 1) * self._batch, min(step * self._batch, self._end))
        in_epochs = (divmod(position, len(self._rows)) for position in positions)
        return [self._rows[int(self._order(epoch)[index])] for epoch, index in in_epochs]

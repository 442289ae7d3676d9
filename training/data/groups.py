"""The rows of one example, which go through the model in the same pass."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from zerolab.training.contract.jobs import Train
from zerolab.training.contract.settings import ROWS_PER_EXAMPLE
from zerolab.training.data.held_out import shuffled
from zerolab.training.data.token_files import Row, Rows


@dataclass(frozen=True)
class Group:
    rows: tuple[Row, ...]
    """One, or a pair's chosen and rejected rows."""
    number: int = 0
    """Among the training data's groups, or among those held out."""
    mismatched: Row | None = None
    """For KTO: this prompt with another example's answer."""
    reference: tuple[float, ...] = ()
    """The reference model's log-probability of each of `scored`."""

    @property
    def scored(self) -> tuple[Row, ...]:
        return (*self.rows, self.mismatched) if self.mismatched else self.rows

    @property
    def tokens(self) -> int:
        return sum(len(row.ids) for row in self.rows)


class Groups(Sequence[Group]):
    def __init__(self, rows: Rows, run: Train, global_batch: int) -> None:
        self._rows, self._run, self._batch = rows, run, global_batch
        self._size = ROWS_PER_EXAMPLE[run.method]

    def __len__(self) -> int:
        return len(self._rows) // self._size

    @overload
    def __getitem__(self, index: int) -> Group: ...
    @overload
    def __getitem__(self, index: slice) -> list[Group]: ...
    def __getitem__(self, index: int | slice) -> Group | list[Group]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        number = range(len(self))[index]
        rows = tuple(self._rows[number * self._size : (number + 1) * self._size])
        if self._run.method != "kto":
            return Group(rows, number)
        other = self._rows[int(self._partners[number])]
        return Group(rows, number, _with_answer(rows[0], other, self._run.sequence_length))

    def counts(self) -> list[int]:
        """How many come from each entry of the data."""
        return [count // self._size for count in self._rows.counts()]

    def longest_row(self) -> Row:
        return self._rows[int(self._rows.lengths().argmax())]

    @property
    def identity(self) -> list[object]:
        """Whatever decides the groups."""
        return [self._rows.identity, self._run.method, self._run.seed, self._batch]

    @functools.cached_property
    def _partners(self) -> NDArray[Any]:
        """As in TRL, each takes the answer of the one before it in its batch of the first epoch."""
        order = shuffled(len(self), [self._run.seed, 0])
        partners = np.empty_like(order)
        for start in range(0, len(order), self._batch):
            batch = order[start : start + self._batch]
            partners[batch] = np.roll(batch, 1)
        return partners


def _with_answer(row: Row, other: Row, limit: int) -> Row:
    prompt, answer = slice(int(row.learned.argmax())), slice(int(other.learned.argmax()), None)
    return Row(
        np.concatenate([row.ids[prompt], other.ids[answer]])[:limit],
        np.concatenate([row.learned[prompt], other.learned[answer]])[:limit],
    )

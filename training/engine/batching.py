"""Splits a step's rows into each rank's micro-batches, and lays those out as tensors."""

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch

from zerolab.training.data.token_files import Row

# A rank with no rows left must still run a micro-batch, since the others wait in collectives.
_FILLER = Row(np.zeros(2, np.int32), np.zeros(2, np.bool_))


@dataclass(frozen=True)
class MicroBatch:
    ids: torch.Tensor
    label_positions: torch.Tensor
    """The positions in the flattened `ids` that predict a learned token."""
    labels: torch.Tensor
    """That token, for each of `label_positions`."""
    lengths: tuple[int, ...] = ()
    """The length of each packed row. Padded rows have none of this field and the next two."""
    positions: torch.Tensor | None = None
    bounds: torch.Tensor | None = None
    """Where each row starts, and where the last one ends."""

    def pinned(self) -> Self:
        return replace(self, **{name: t.pin_memory() for name, t in self._tensors().items()})  # type: ignore[arg-type]

    def to(self, device: torch.device) -> Self:
        moved = {name: t.to(device, non_blocking=True) for name, t in self._tensors().items()}
        return replace(self, **moved)  # type: ignore[arg-type]

    def _tensors(self) -> dict[str, torch.Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if torch.is_tensor(value)}


def lay_out(rows: Sequence[Row], packed: bool) -> MicroBatch:
    rows = rows or [_FILLER]
    lengths = [len(row.ids) for row in rows]
    widths = lengths if packed else [max(lengths)] * len(rows)
    bounds = [0, *itertools.accumulate(widths)]
    ids, learned = np.zeros(bounds[-1], np.int64), np.zeros(bounds[-1], np.bool_)
    for row, start, length in zip(rows, bounds, lengths, strict=False):
        ids[start : start + length] = row.ids
        learned[start + 1 : start + length] = row.learned[1:]
    predicted = np.flatnonzero(learned)
    batch = MicroBatch(
        torch.from_numpy(ids).view(1 if packed else len(rows), -1),
        torch.from_numpy(predicted - 1),
        torch.from_numpy(ids[predicted]),
    )
    if not packed:
        return batch
    positions = torch.from_numpy(np.concatenate([np.arange(length) for length in lengths]))
    ends = torch.tensor(bounds, dtype=torch.int32)
    return replace(batch, lengths=tuple(lengths), positions=positions[None], bounds=ends)


@dataclass(frozen=True)
class BatchPartitioner:
    """Every rank computes the whole partition, so that the ranks need not communicate."""

    workers: int
    micro_batch: int
    sequence_length: int
    packed: bool

    def partition(self, rows: Sequence[Row]) -> list[list[list[Row]]]:
        """For each rank, the rows of each micro-batch. All ranks have the same number of those."""
        groups = self._by_tokens(rows) if self.packed else self._by_rows(rows)
        rounds = [groups[at : at + self.workers] for at in range(0, len(groups), self.workers)]
        # Alternate the order, so that rank 0 does not get the fullest micro-batch of every round.
        rounds = [each[::-1] if number % 2 else each for number, each in enumerate(rounds)]
        return [[each[rank] for each in rounds] for rank in range(self.workers)]

    def _by_rows(self, rows: Sequence[Row]) -> list[list[Row]]:
        """Rows of similar length share a micro-batch, since they need the least padding."""
        count = self.workers * math.ceil(len(rows) / (self.workers * self.micro_batch))
        ordered, size = _longest_first(rows), math.ceil(len(rows) / count)
        return [ordered[number * size : (number + 1) * size] for number in range(count)]

    def _by_tokens(self, rows: Sequence[Row]) -> list[list[Row]]:
        """Each row goes to the emptiest micro-batch. That never takes more of them than padding."""
        capacity, ordered = self.micro_batch * self.sequence_length, _longest_first(rows)
        rounds = math.ceil(tokens(rows) / (self.workers * capacity))
        while True:
            groups: list[list[Row]] = [[] for _ in range(rounds * self.workers)]
            loads = [(0, number) for number in range(len(groups))]
            for row in ordered:
                load, number = loads[0]
                groups[number].append(row)
                heapq.heapreplace(loads, (load + len(row.ids), number))
            if max(loads)[0] <= capacity or len(groups) * self.micro_batch >= len(rows):
                return sorted(groups, key=tokens, reverse=True)
            rounds += 1


def tokens(rows: Sequence[Row]) -> int:
    return sum(len(row.ids) for row in rows)


def _longest_first(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: len(row.ids), reverse=True)

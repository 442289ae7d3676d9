"""Splits a step's examples into each rank's micro-batches, and lays those out as tensors."""

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch

from zerolab.training.data.groups import Group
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
    group_tokens: int
    """The most that one group has."""
    packed: bool

    def partition(self, groups: Sequence[Group]) -> list[list[list[Group]]]:
        """For each rank, the groups of each micro-batch. All have the same number of those."""
        parts = self._by_tokens(groups) if self.packed else self._by_count(groups)
        rounds = [parts[at : at + self.workers] for at in range(0, len(parts), self.workers)]
        # Alternate the order, so that rank 0 does not get the fullest micro-batch of every round.
        rounds = [each[::-1] if number % 2 else each for number, each in enumerate(rounds)]
        return [[each[rank] for each in rounds] for rank in range(self.workers)]

    def _by_count(self, groups: Sequence[Group]) -> list[list[Group]]:
        """Groups of similar length share a micro-batch, since they need the least padding."""
        count = self.workers * math.ceil(len(groups) / (self.workers * self.micro_batch))
        ordered, size = _longest_first(groups), math.ceil(len(groups) / count)
        return [ordered[number * size : (number + 1) * size] for number in range(count)]

    def _by_tokens(self, groups: Sequence[Group]) -> list[list[Group]]:
        """Each goes to the emptiest micro-batch. That never takes more of them than padding."""
        capacity, ordered = self.micro_batch * self.group_tokens, _longest_first(groups)
        rounds = math.ceil(tokens(groups) / (self.workers * capacity))
        while True:
            parts: list[list[Group]] = [[] for _ in range(rounds * self.workers)]
            loads = [(0, number) for number in range(len(parts))]
            for group in ordered:
                load, number = loads[0]
                parts[number].append(group)
                heapq.heapreplace(loads, (load + group.tokens, number))
            if max(loads)[0] <= capacity or len(parts) * self.micro_batch >= len(groups):
                return sorted(parts, key=tokens, reverse=True)
            rounds += 1


def tokens(groups: Sequence[Group]) -> int:
    return sum(group.tokens for group in groups)


def _longest_first(groups: Sequence[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: group.tokens, reverse=True)

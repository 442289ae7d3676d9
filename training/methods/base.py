"""What the engine needs to know of a method.

A method divides each micro-batch's sums by totals of the whole batch. The engine then only adds up
the shares of all micro-batches and ranks, so the way in which a batch is split changes nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Protocol

import torch

from zerolab.training.contract.settings import TrainSettings
from zerolab.training.data.groups import Group
from zerolab.training.data.token_files import Row

LOSS = "loss"

Totals = dict[str, float]
Shares = dict[str, torch.Tensor]
LogProbs = Callable[[Sequence[Row]], list[float]]
"""Runs the model without gradients, on all ranks together, and gives each row's log-probability."""


class Forward(Protocol):
    """The model's pass over one micro-batch. A method calls one of the two, once."""

    def cross_entropy(self, factor: float) -> torch.Tensor:
        """The sum over the learned tokens, times `factor`."""
        ...

    def token_log_probs(self) -> torch.Tensor:
        """Of each learned token, in the order of the rows."""
        ...


class Method(ABC):
    has_reference: ClassVar[bool] = False
    """Whether groups must come with the log-probabilities of the model that the run began with."""
    has_dropout: ClassVar[bool] = False
    """Its noise would drown the small differences that preferences are learned from."""

    def __init__(self, run: TrainSettings) -> None:
        self.run = run

    def rows(self, group: Group) -> Sequence[Row]:
        """As they go through the model."""
        return group.rows

    @abstractmethod
    def totals(self, groups: Sequence[Group], log_probs: LogProbs) -> Totals:
        """Of a whole batch. Those of several batches add up. Every rank calls this."""

    @abstractmethod
    def shares(self, forward: Forward, groups: Sequence[Group], totals: Totals) -> Shares:
        """One micro-batch's part of the `LOSS` and of any metrics. It may have no groups."""


def learned_tokens(row: Row) -> int:
    return int(row.learned[1:].sum())


def row_sums(token_log_probs: torch.Tensor, rows: Iterable[Row]) -> torch.Tensor:
    # With one part more, so that even the result for no rows hangs on the model's graph.
    parts = token_log_probs.split([*map(learned_tokens, rows), 0])
    return torch.stack([part.sum() for part in parts])[:-1]


def pair_metrics(chosen: torch.Tensor, rejected: torch.Tensor, pairs: float) -> Shares:
    """From each pair's two rewards."""
    sums = {
        "margin": chosen - rejected,
        "accuracy": (chosen > rejected).float(),
        "chosen_reward": chosen,
        "rejected_reward": rejected,
    }
    return {name: values.detach().sum() / pairs for name, values in sums.items()}

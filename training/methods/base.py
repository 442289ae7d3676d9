"""What the engine needs to know of a method.

A method gives sums and their divisor apart. The engine adds the sums over all micro-batches and
ranks, and then divides, so that the way in which a batch is split does not change the result.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from zerolab.training.data.token_files import Row

LOSS = "loss"


class Method(Protocol):
    def divisor(self, rows: Sequence[Row]) -> int:
        """How many things the sums over these rows are averaged over."""
        ...

    def sums(self, cross_entropy: Callable[[], torch.Tensor]) -> dict[str, torch.Tensor]:
        """One micro-batch's `LOSS`, and any metrics to record with it, by name.

        `cross_entropy` runs the model, and sums over the micro-batch's learned tokens.
        """
        ...

"""Supervised fine-tuning: the mean cross-entropy of the learned tokens."""

from collections.abc import Callable, Sequence

import torch

from zerolab.training.data.token_files import Row
from zerolab.training.methods.base import LOSS


class Sft:
    def divisor(self, rows: Sequence[Row]) -> int:
        return sum(int(row.learned[1:].sum()) for row in rows)

    def sums(self, cross_entropy: Callable[[], torch.Tensor]) -> dict[str, torch.Tensor]:
        return {LOSS: cross_entropy()}

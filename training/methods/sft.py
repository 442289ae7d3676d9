"""Supervised fine-tuning: the mean cross-entropy of the learned tokens."""

from collections.abc import Sequence

from zerolab.training.data.groups import Group
from zerolab.training.methods.base import (
    LOSS,
    Forward,
    LogProbs,
    Method,
    Shares,
    Totals,
    learned_tokens,
)


class Sft(Method):
    has_dropout = True

    def totals(self, groups: Sequence[Group], log_probs: LogProbs) -> Totals:
        return {"tokens": sum(learned_tokens(group.rows[0]) for group in groups)}

    def shares(self, forward: Forward, groups: Sequence[Group], totals: Totals) -> Shares:
        return {LOSS: forward.cross_entropy(1 / max(1, totals["tokens"]))}

"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024), from single answers with a label.

An answer's reward is held against the batch's KL divergence from the reference. That is estimated
from prompts with each other's answers, in a pass of its own before the step.
"""

from collections.abc import Sequence

import torch

from zerolab.training.data.groups import Group
from zerolab.training.methods.base import LOSS, Forward, LogProbs, Method, Shares, Totals, row_sums


class Kto(Method):
    has_reference = True

    def totals(self, groups: Sequence[Group], log_probs: LogProbs) -> Totals:
        mismatched = log_probs([group.mismatched for group in groups if group.mismatched])
        rejected = sum(group.rows[0].is_rejected for group in groups)
        return {
            "chosen": len(groups) - rejected,
            "rejected": rejected,
            "kl": sum(mismatched) - sum(group.reference[1] for group in groups),
        }

    def shares(self, forward: Forward, groups: Sequence[Group], totals: Totals) -> Shares:
        beta, count = self.run.beta, totals["chosen"] + totals["rejected"]
        kl = max(0.0, totals["kl"] / count)
        own = row_sums(forward.token_log_probs(), (group.rows[0] for group in groups))
        rewards = beta * (own - own.new_tensor([group.reference[0] for group in groups]))
        is_rejected = own.new_tensor([group.rows[0].is_rejected for group in groups])
        gains = (rewards - beta * kl) * (1 - 2 * is_rejected)
        weights = 1 + (self.run.undesirable_weight - 1) * is_rejected
        shares = {
            LOSS: (weights * torch.sigmoid(-gains)).sum() / count,
            "accuracy": (gains > 0).sum() / count,
            "kl": own.new_tensor(kl * len(groups) / count),
        }
        for side, is_its in ("chosen", 1 - is_rejected), ("rejected", is_rejected):
            if totals[side]:
                shares[f"{side}_reward"] = (rewards.detach() * is_its).sum() / totals[side]
        if totals["chosen"] and totals["rejected"]:
            shares["margin"] = shares["chosen_reward"] - shares["rejected_reward"]
        return shares

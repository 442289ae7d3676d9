"""Odds ratio preference optimisation (Hong et al., 2024), which needs no reference model.

As in TRL, the supervised term covers the chosen row's prompt too.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from zerolab.training.data.groups import Group
from zerolab.training.data.token_files import Row
from zerolab.training.methods.base import (
    LOSS,
    Forward,
    LogProbs,
    Method,
    Shares,
    Totals,
    learned_tokens,
    pair_metrics,
    row_sums,
)

# The odds of an answer that is certain would be endless.
_MOST_LOG_PROB = -1e-7


class Orpo(Method):
    def rows(self, group: Group) -> Sequence[Row]:
        chosen, rejected = group.rows
        return Row(chosen.ids, np.ones_like(chosen.learned)), rejected

    def totals(self, groups: Sequence[Group], log_probs: LogProbs) -> Totals:
        return {"pairs": len(groups), "tokens": sum(len(each.rows[0].ids) - 1 for each in groups)}

    def shares(self, forward: Forward, groups: Sequence[Group], totals: Totals) -> Shares:
        tokens = forward.token_log_probs()
        passed = [row for group in groups for row in self.rows(group)]
        rows = [row for group in groups for row in group.rows]
        nll = -row_sums(tokens, passed)[::2].sum() / totals["tokens"]
        masks = (row.learned[1:][each.learned[1:]] for row, each in zip(rows, passed, strict=True))
        in_answers = torch.from_numpy(np.flatnonzero(np.concatenate([[], *masks])))
        sums = row_sums(tokens[in_answers.to(tokens.device)], rows)
        means = sums / sums.new_tensor(list(map(learned_tokens, rows)))
        log_odds = means - (-means.clamp(max=_MOST_LOG_PROB).expm1()).log()
        ratios = logsigmoid(log_odds[::2] - log_odds[1::2])
        beta, pairs = self.run.beta, totals["pairs"]
        return {
            LOSS: nll - beta * ratios.sum() / pairs,
            "nll": nll.detach(),
            **pair_metrics(beta * means[::2], beta * means[1::2], pairs),
        }

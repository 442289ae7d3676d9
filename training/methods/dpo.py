"""Direct preference optimisation (Rafailov et al., 2023), with its sigmoid loss."""

from collections.abc import Sequence

from torch.nn.functional import logsigmoid

from zerolab.training.data.groups import Group
from zerolab.training.methods.base import (
    LOSS,
    Forward,
    LogProbs,
    Method,
    Shares,
    Totals,
    pair_metrics,
    row_sums,
)


class Dpo(Method):
    has_reference = True

    def totals(self, groups: Sequence[Group], log_probs: LogProbs) -> Totals:
        return {"pairs": len(groups)}

    def shares(self, forward: Forward, groups: Sequence[Group], totals: Totals) -> Shares:
        own = row_sums(forward.token_log_probs(), (row for group in groups for row in group.rows))
        reference = own.new_tensor([value for group in groups for value in group.reference])
        chosen, rejected = (self.run.beta * (own - reference)).view(-1, 2).unbind(1)
        loss = -logsigmoid(chosen - rejected).sum() / totals["pairs"]
        return {LOSS: loss, **pair_metrics(chosen, rejected, totals["pairs"])}

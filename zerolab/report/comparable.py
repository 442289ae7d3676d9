"""Whether the held-out losses of several runs measure the same thing."""

from collections.abc import Sequence

from zerolab.training.contract.jobs import Train

_OF_THE_LOSS = ("method", "beta", "undesirable_weight")
_OF_THE_TOKENS = (
    *("model", "eval_data", "eval_fraction", "columns", "data_format", "chat_template"),
    *("special_tokens", "sequence_length", "long_rows"),
)
_OF_A_FRACTION = ("data", "data_subset", "data_split", "seed")


def why_losses_differ(runs: Sequence[Train]) -> str:
    """A sentence, or nothing if the lowest loss is the best run's."""
    keys = [*_OF_THE_LOSS, *_OF_THE_TOKENS]
    keys += _OF_A_FRACTION if any(run.eval_fraction for run in runs) else ()
    unlike = [key for key in keys if any(getattr(r, key) != getattr(runs[0], key) for r in runs)]
    if not unlike:
        return ""
    return f"Their losses do not compare, since these differ: {', '.join(unlike)}."

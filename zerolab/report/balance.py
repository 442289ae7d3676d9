"""Whether the workers share the work evenly. Every step lasts as long as its slowest rank."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from zerolab.jobs.history import History, Span, column_sums

_TOLERANCE = 0.1


@dataclass(frozen=True)
class Rank:
    """Its means over the steps."""

    rank: int
    seconds: float
    tokens: float | None


@dataclass(frozen=True)
class Balance:
    balanced: bool | None
    """None if there is nothing to compare."""
    verdict: str
    waiting: float | None = None
    """The share of their time for which the ranks wait for each step's slowest."""
    ranks: tuple[Rank, ...] = ()


def ranked_spans(history: History) -> list[Span]:
    """Since the number of workers last changed, as it may when a run is resumed."""
    spans = history.warm[::-1]
    workers = len(spans[0].rank_seconds) if spans else 0
    return list(itertools.takewhile(lambda s: len(s.rank_seconds) == workers > 0, spans))[::-1]


def judge(history: History) -> Balance:
    if not history.spans:
        return Balance(None, "No step has finished.")
    spans = ranked_spans(history)
    seconds = column_sums([span.rank_seconds for span in spans])
    if not any(seconds):
        return Balance(None, "This submission did not record each rank's time.")
    steps = sum(span.ranked_steps for span in spans)
    tokens = column_sums([span.rank_tokens for span in spans])
    tokens = tokens if len(tokens) == len(seconds) else ()
    ranks = tuple(
        Rank(rank, own / steps, tokens[rank] / steps if tokens else None)
        for rank, own in enumerate(seconds)
    )
    if len(ranks) == 1:
        return Balance(None, "There is one worker, so nothing to balance.", None, ranks)
    waiting = max(0.0, 1 - fmean(seconds) / sum(span.slowest_seconds for span in spans))
    fault = _fault(seconds, tokens, waiting)
    verdict = f"Not balanced: {fault}" if fault else "The workers are balanced."
    cost = f"Waiting for each step's slowest rank takes {waiting:.0%} of the workers' time."
    return Balance(not fault, f"{verdict} {cost}", waiting, ranks)


def _fault(seconds: Sequence[float], tokens: Sequence[float], waiting: float) -> str:
    rows = "Use a larger global_batch, or a shorter sequence_length."
    slowest = seconds.index(max(seconds))
    if (longer := _excess(seconds, slowest)) > _TOLERANCE:
        slow = f"rank {slowest} takes {longer:.0%} longer than the others"
        if not tokens:
            return f"{slow}."
        if (more := _excess(tokens, slowest)) > longer / 2:
            return f"{slow}, as it gets {more:.0%} more tokens. {rows}"
        return (
            f"{slow}, which its tokens do not explain. Look at its card, its cooling and what "
            "else runs on its host."
        )
    # A rank that waits inside a pass, as under ZeRO-3, seems as busy as the one that it waits for.
    if tokens and (more := _excess(tokens, fullest := tokens.index(max(tokens)))) > _TOLERANCE:
        return f"rank {fullest} gets {more:.0%} more tokens than the others. {rows}"
    if waiting > _TOLERANCE:
        return f"no single rank is slow, but their times differ within a step. {rows}"
    return ""


def _excess(values: Sequence[float], rank: int) -> float:
    """Over the median of the other ranks, or over the mean of all if most of those had nothing."""
    usual = median([*values[:rank], *values[rank + 1 :]]) or fmean(values)
    return values[rank] / usual - 1 if usual else 0.0

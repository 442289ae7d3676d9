"""What became of a run's rows, and whether too many were lost to go on."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from zerolab.training.contract.jobs import Train
from zerolab.training.contract.results import RowCounts
from zerolab.training.data.token_files import Summary

MOST_LOST = 0.05
_KEPT_BY_ADVICE = 0.99


def percentile(lengths: Mapping[int, int], share: float) -> int:
    """The least length that this share of the rows does not exceed."""
    left = math.ceil(sum(lengths.values()) * share - 1e-9)
    for length in sorted(lengths):
        if (left := left - lengths[length]) <= 0:
            return length
    return 0


def counts_of(summary: Summary) -> RowCounts:
    """An entry of 0.1.0 has its dropped rows only in its remarks."""
    return summary.counts or RowCounts(rows_read=summary.rows, rows_kept=summary.rows, dropped={})


def total(summaries: Iterable[Summary]) -> RowCounts:
    counts = list(map(counts_of, summaries))
    return RowCounts(
        rows_read=sum(each.rows_read for each in counts),
        rows_kept=sum(each.rows_kept for each in counts),
        dropped=dict(sum((Counter(each.dropped) for each in counts), Counter())),
    )


def balance(summaries: list[Summary], run: Train) -> str:
    """For KTO, whose paper wants the desirable answers to weigh 1 to 4/3 of the others."""
    bad = sum(summary.rejected for summary in summaries)
    good = sum(summary.rows for summary in summaries) - bad
    counted = f"{good:,} desirable and {bad:,} undesirable answers"
    if not (good and bad) or 0.75 <= good / (bad * run.undesirable_weight) <= 4 / 3:
        return counted
    return f"{counted}; undesirable_weight: {good / bad:.2g} would balance them"


def too_many_lost(name: str, summary: Summary, run: Train, model_limit: int | None) -> str:
    """Why the run must not start, or nothing. `drop` and `cut` accept any loss but the whole."""
    counts = counts_of(summary)
    lost = counts.dropped.get("too_long", 0)
    rows = counts.rows_kept + lost
    is_accepted = run.long_rows in ("drop", "cut") or lost <= MOST_LOST * rows
    if summary.rows and is_accepted:
        return ""
    if not lost:
        return f"{name} has no row with an answer that the chat template can prompt for"
    needed = percentile(summary.lengths, _KEPT_BY_ADVICE)
    fix = f"set sequence_length: {needed}, which keeps 99% of them"
    if model_limit and needed > model_limit:
        fix = (
            f"a sequence_length of {needed} would keep 99% of them, but {run.model.name} takes "
            f"{model_limit}: shorten the rows, or use a model that takes more"
        )
    if summary.rows:
        fix += "; or set long_rows: drop to train without them"
    return (
        f"{lost:,} of the {rows:,} rows of {name} ({lost / rows:.1%}) are longer than the "
        f"sequence_length of {run.sequence_length}, and would be lost; {fix}"
    )

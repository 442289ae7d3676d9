"""The report: its figures for JSON, and its page, which needs no script and no other file."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jinja2

from zerolab.jobs.history import WARM_UP_STEPS, History, Span, Spread
from zerolab.jobs.submissions import State
from zerolab.lab.units import GIB
from zerolab.report.balance import Balance, judge, ranked_spans
from zerolab.report.charts import COLOURS, WIDE, Chart, Curve, chart, figure
from zerolab.report.settings import settings

_MEMORIES = {"gpu_allocated_bytes": "GPU", "host_bytes": "Host"}


@dataclass(frozen=True)
class _Peaks:
    """Of one kind of memory, in GiB."""

    name: str
    predicted: float | None
    ranks: dict[int, float]


def summary(state: State, history: History) -> dict[str, Any]:
    last = history.spans[-1].last if history.spans else None
    return {
        **state.as_json(),
        "steps": last.step if last else 0,
        "total_steps": last and last.total_steps,
        "loss": last and last.loss,
        "tokens": round(sum(span.tokens for span in history.spans)),
        "seconds": sum(span.seconds for span in history.spans),
        "tokens_per_s": history.tokens_per_s,
        "step_seconds": history.step_seconds,
        "balance": asdict(judge(history)),
        "memory": history.memory and history.memory.model_dump(),
        "notes": history.unreadable,
    }


def templates(*folders: Path) -> jinja2.Environment:
    """The report's, and those in `folders`, which may build on them."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([Path(__file__).parent, *folders]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "duration": _duration, "date": _date}
    return environment


def render(state: State, history: History) -> str:
    return templates().get_template("page.html").render(values(state, history))


def values(state: State, history: History) -> dict[str, Any]:
    spans, balance = history.spans, judge(history)
    held_out = [(e.step, e.loss) for e in history.evaluations if e.loss is not None]
    losses = [_spread("Training", spans, lambda span: span.loss), Curve("Held out", held_out, 1)]
    pace = [(span.last.step, span.tokens / span.seconds) for span in history.warm if span.seconds]
    step_times = [(span.last.step, span.seconds / span.steps) for span in history.warm]
    rates = [(s.last.step, s.last.learning_rate) for s in spans if s.last.learning_rate is not None]
    charts = {
        "loss": chart("Mean loss", losses, from_zero=False, width=WIDE),
        "margin": chart("Reward margin", _metric(history, "margin"), from_zero=False),
        "accuracy": chart("Reward accuracy", _metric(history, "accuracy")),
        "rate": chart("Learning rate", [Curve("", rates)]),
        "norm": chart("Gradient norm", [_spread("", spans, lambda span: span.grad_norm)]),
        "pace": chart("Tokens per second, without padding", [Curve("", pace)]),
        "step": chart("Seconds per step", [Curve("", step_times)]),
        **_rank_charts(history, balance),
    }
    return {
        "state": state,
        "history": history,
        "totals": summary(state, history),
        "settings": settings(history.contract) if history.contract else {},
        "held_out": held_out,
        "balance": balance,
        "charts": charts,
        "colours": _rank_colours(balance),
        "peaks": _peaks(history),
        "span_steps": max((span.steps for span in spans), default=1),
        "warm_up_steps": WARM_UP_STEPS * (len(spans) > WARM_UP_STEPS),
        "now": time.time(),
    }


def _spread(label: str, spans: list[Span], pick: Callable[[Span], Spread | None]) -> Curve:
    known = [(span.last.step, spread) for span in spans if (spread := pick(span))]
    band = [(step, spread.low, spread.high) for step, spread in known]
    merged = any(span.steps > 1 for span in spans)
    return Curve(label, [(step, spread.mean) for step, spread in known], 0, band if merged else ())


def _metric(history: History, name: str) -> list[Curve]:
    held_out = [(e.step, v) for e in history.evaluations if (v := e.metrics.get(name)) is not None]
    training = _spread("Training", history.spans, lambda span: span.metrics.get(name))
    return [training, Curve("Held out", held_out, 1)]


def _rank_colours(balance: Balance) -> dict[int, int]:
    """The ranks that are drawn: all, or the slowest and the fastest if colours would repeat."""
    ranks = [rank.rank for rank in sorted(balance.ranks, key=lambda rank: rank.seconds)]
    if len(ranks) > COLOURS:
        ranks = ranks[: COLOURS // 2] + ranks[-COLOURS // 2 :]
    return {rank: colour for colour, rank in enumerate(sorted(ranks))}


def _rank_charts(history: History, balance: Balance) -> dict[str, Chart | None]:
    spans = ranked_spans(history)

    def curves(sums: Callable[[Span], tuple[float, ...]]) -> list[Curve]:
        return [
            Curve(
                f"Rank {rank}",
                [(s.last.step, sums(s)[rank] / s.ranked_steps) for s in spans if sums(s)[rank:]],
                colour,
            )
            for rank, colour in _rank_colours(balance).items()
        ]

    return {
        "rank_seconds": chart("Each rank's seconds per step", curves(lambda s: s.rank_seconds)),
        "rank_tokens": chart("Each rank's tokens per step", curves(lambda s: s.rank_tokens)),
    }


def _peaks(history: History) -> list[_Peaks]:
    if not (memory := history.memory):
        return []
    found = []
    for key, name in _MEMORIES.items():
        predicted = getattr(memory.predicted, key, None)
        ranks = {each.rank: size / GIB for each in memory.ranks if (size := getattr(each, key))}
        found += [_Peaks(name, predicted and predicted / GIB, ranks)] if ranks else []
    return found


def _duration(seconds: float) -> str:
    for size, unit in (86400, "days"), (3600, "h"), (60, "min"):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.3g} s"


def _date(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(at))

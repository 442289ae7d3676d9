"""Several submissions on one page: their curves together, and the settings that differ."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from zerolab.jobs.history import History, Span
from zerolab.jobs.submissions import State
from zerolab.report.charts import COLOURS, WIDE, Curve, Point, chart
from zerolab.report.comparable import why_losses_differ
from zerolab.report.page import summary, templates
from zerolab.report.settings import settings
from zerolab.training.contract.jobs import Train


@dataclass(frozen=True)
class Compared:
    label: str
    colour: int
    history: History
    totals: dict[str, Any]

    @property
    def settings(self) -> dict[str, str]:
        return settings(self.history.contract) if self.history.contract else {}

    @property
    def held_out(self) -> list[Point]:
        return [(e.step, e.loss) for e in self.history.evaluations if e.loss is not None]

    @property
    def lowest(self) -> Point | tuple[None, None]:
        return min(self.held_out, key=lambda point: point[1], default=(None, None))


def compared(submissions: Sequence[tuple[State, History]]) -> list[Compared]:
    names = Counter(state.ref.run for state, _ in submissions)
    return [
        Compared(
            state.ref.run + f" {state.ref.id}" * (names[state.ref.run] > 1),
            number % COLOURS,
            history,
            summary(state, history),
        )
        for number, (state, history) in enumerate(submissions)
    ]


def differences(runs: Sequence[Compared]) -> dict[str, list[str | None]]:
    each = [run.settings for run in runs]
    listed = {name: [own.get(name) for own in each] for one in each for name in one}
    return {name: found for name, found in listed.items() if len(set(found)) > 1}


def caveat(runs: Sequence[Compared]) -> str:
    jobs = (contract.run for run in runs if (contract := run.history.contract))
    return why_losses_differ([job for job in jobs if isinstance(job, Train)])


def render(runs: Sequence[Compared]) -> str:
    return templates().get_template("comparison.html").render(values(runs))


def values(runs: Sequence[Compared]) -> dict[str, Any]:
    def curves(pick: Callable[[Span], float | None]) -> list[Curve]:
        def points(spans: list[Span]) -> list[Point]:
            return [(span.last.step, value) for span in spans if (value := pick(span)) is not None]

        return [Curve(run.label, points(run.history.spans), run.colour) for run in runs]

    def metric(name: str) -> list[Curve]:
        return curves(lambda span: found.mean if (found := span.metrics.get(name)) else None)

    held_out = [Curve(run.label, run.held_out, run.colour) for run in runs]
    training = curves(lambda span: span.loss.mean if span.loss else None)
    differing = differences(runs)
    notes = [f"{run.label}: {note}" for run in runs for note in run.history.unreadable]
    notes += filter(None, [caveat(runs)])
    return {
        "runs": runs,
        "notes": notes,
        "differences": differing,
        "common": {
            name: value for name, value in runs[0].settings.items() if name not in differing
        },
        "wide": [
            chart("Held-out loss", held_out, from_zero=False, width=WIDE),
            chart("Training loss", training, from_zero=False, width=WIDE),
        ],
        "narrow": [
            chart("Reward margin", metric("margin"), from_zero=False),
            chart("Reward accuracy", metric("accuracy")),
            chart("Learning rate", curves(lambda span: span.last.learning_rate)),
            chart("Gradient norm", curves(lambda s: s.grad_norm.mean if s.grad_norm else None)),
        ],
        "now": time.time(),
    }

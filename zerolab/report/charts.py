"""The geometry of a line chart over steps. The page's template draws it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

Point = tuple[float, float]

COLOURS = 8
WIDE = 940
_HEIGHT = 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 22, 10, 42
_MOST_POINTS = 500
_MOST_DOTS = 40
_TICKS = 5


@dataclass(frozen=True)
class Curve:
    label: str
    points: Sequence[Point]
    colour: int = 0
    band: Sequence[tuple[float, float, float]] = ()
    """The lowest and highest value around each step."""


@dataclass(frozen=True)
class Drawn:
    label: str
    colour: int
    line: str
    band: str
    dots: list[tuple[float, float, str]]


@dataclass(frozen=True)
class Chart:
    title: str
    width: int
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    curves: list[Drawn]
    height: int = _HEIGHT

    @property
    def legend(self) -> dict[str, int]:
        return {curve.label: curve.colour for curve in self.curves if curve.label}


def chart(
    title: str, curves: Sequence[Curve], from_zero: bool = True, width: int = 460
) -> Chart | None:
    """None if there is nothing to draw."""
    if not (curves := [curve for curve in curves if curve.points]):
        return None
    steps = [step for curve in curves for step, _ in curve.points]
    values = [value for curve in curves for _, value in curve.points]
    values += [value for curve in curves for _, *ends in curve.band for value in ends]
    last = max(1, *steps)
    x_ticks = [tick for tick in _ticks(0, last, least_gap=1) if tick <= last]
    y_ticks = _ticks(0 if from_zero else min(values), max(values))

    def x(step: float) -> float:
        return round(_LEFT + step / last * (width - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        share = (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return round(_HEIGHT - _BOTTOM - share * (_HEIGHT - _BOTTOM - _TOP), 1)

    def path(points: Sequence[Point]) -> str:
        return " ".join(f"{x(step):g},{y(value):g}" for step, value in points)

    def drawn(curve: Curve) -> Drawn:
        outline = [(step, low) for step, low, _ in curve.band]
        outline += [(step, high) for step, _, high in reversed(curve.band)]
        *earlier, end = curve.points
        kept = [*earlier[:: math.ceil(len(earlier) / _MOST_POINTS) or 1], end]
        marked = kept if len(kept) <= _MOST_DOTS else []
        dots = [(x(step), y(value), f"step {step:,}: {figure(value)}") for step, value in marked]
        return Drawn(curve.label, curve.colour, path(kept), path(outline), dots)

    return Chart(
        title,
        width,
        [(x(tick), _label(tick)) for tick in x_ticks],
        [(y(tick), _label(tick)) for tick in y_ticks],
        list(map(drawn, curves)),
    )


def figure(value: float) -> str:
    """Four digits, or the whole number if that is longer."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Round numbers that enclose both."""
    extent = max(high - low, abs(high) / 100) or 1
    rough = max(extent / _TICKS, least_gap, 1e-30)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(factor * unit for factor in (1, 2, 5, 10, 20) if factor * unit >= rough)
    start = math.floor(low / gap)
    return [index * gap for index in range(start, max(start + 1, math.ceil(high / gap)) + 1)]


def _label(value: float) -> str:
    for size, suffix in (1e6, "M"), (1e3, "k"):
        if size <= abs(value) < 1e9:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}".replace("e-0", "e-")

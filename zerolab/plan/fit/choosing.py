"""Of the fastest settings that fit, the one with the most room, and why each faster one lost."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from zerolab.models.shapes import Shape
from zerolab.plan.fit.room import Room, Use
from zerolab.plan.fit.speed import StepTime, step_time
from zerolab.plan.memory import Estimate, Setting, estimate
from zerolab.plan.run.batch import Batch
from zerolab.plan.run.zero import Zero

# The speed model is not better than this, so such settings count as equally fast.
_AS_FAST = 1.05
# Offload takes RAM and cores that other jobs could have, so it must be this much faster to win.
_OFFLOAD_GAIN = 1.25


class Candidate:
    """One setting in the room that its run has."""

    def __init__(self, zero: Zero, kind: Setting, batch: Batch, shape: Shape, room: Room) -> None:
        self.zero, self.batch = zero, batch
        self._kind, self._shape, self._room = kind, shape, room

    @cached_property
    def setting(self) -> Setting:
        batch = self.batch
        return replace(self._kind, micro_batch=batch.micro_batch, accumulation=batch.accumulation)

    @cached_property
    def time(self) -> StepTime:
        return step_time(self._shape, self._kind, self.batch, self._room.rates)

    @property
    def cost(self) -> float:
        return self.time.total_s * (1 if self.zero.offload == "none" else _OFFLOAD_GAIN)

    @cached_property
    def estimate(self) -> Estimate:
        return estimate(self._shape, self.setting)

    @cached_property
    def uses(self) -> dict[str, Use]:
        return {use.kind: use for use in self._room.uses(self.estimate)}

    @property
    def short(self) -> list[Use]:
        return [use for use in self.uses.values() if use.is_short]

    @property
    def fits_card(self) -> bool:
        return all(use.kind != "gpu" for use in self.short)

    @property
    def why_not(self) -> str:
        return f"needs {' and '.join(map(str, self.short))}"

    def __str__(self) -> str:
        parts = [f"stage {self.zero.stage}"]
        parts += [f"offload {self.zero.offload}"] * (self.zero.offload != "none")
        parts += [f"micro_batch {self.setting.micro_batch}"]
        some = f" of {self.setting.checkpointed_layers} layers"
        if self.setting.checkpointing:
            parts.append("checkpointing" + some * bool(self.setting.checkpointed_layers))
        parts += ["pinned"] * self.zero.pinned + ["hpz"] * (self.zero.hpz_ranks > 1)
        return ", ".join(parts + ["small buffers"] * self.zero.lean)


@dataclass(frozen=True)
class Choice:
    best: Candidate
    """If nothing fits, the nearest to fitting."""
    lost: list[Candidate]
    """For each stage and offload, the slowest setting that would still have been faster."""
    frugal: list[Candidate]
    """Of each stage and offload, those that take the least memory."""

    candidates: list[Candidate] = field(default_factory=list)
    """All, the fastest first, if any fits."""

    @property
    def fits(self) -> bool:
        return not self.best.short


def choose(
    kinds: Sequence[tuple[Zero, Setting]], batches: Sequence[Batch], shape: Shape, room: Room
) -> Choice:
    """Between equally fast kinds the earlier wins; of a stage and offload, the last is the leanest.

    `batches` begin with the smallest micro-batch.
    """
    leanest = {_group(zero): (zero, kind) for zero, kind in kinds}
    # Memory grows with the micro-batch, but for what it takes to accumulate at all.
    ends = [batches[0], *(batch for batch in batches[1:] if batch.accumulation == 1)]
    frugal = [Candidate(*kind, batch, shape, room) for kind in leanest.values() for batch in ends]
    if not (possible := {_group(each.zero) for each in frugal if not each.short}):
        return Choice(min(frugal, key=_distance), [], frugal)
    candidates = [Candidate(*kind, batch, shape, room) for kind in kinds for batch in batches]
    candidates.sort(key=lambda candidate: round(candidate.cost, 9))
    fitting = (each for each in candidates if _group(each.zero) in possible and not each.short)
    fastest = next(fitting)
    limit = _AS_FAST * fastest.cost
    as_fast = itertools.takewhile(lambda each: each.cost <= limit, fitting)
    # Offload only moves the need to the host, so it is not taken for the sake of room.
    alike = [each for each in as_fast if each.zero.offload in ("none", fastest.zero.offload)]
    best = min([fastest, *alike], key=lambda each: each.estimate.gpu_required_bytes)
    nearest = {_group(each.zero): each for each in candidates[: candidates.index(fastest)]}
    lost = sorted((each for each in nearest.values() if each.short), key=candidates.index)
    return Choice(best, lost, frugal, candidates)


def _group(zero: Zero) -> tuple[int, str]:
    return zero.stage, zero.offload


def _distance(candidate: Candidate) -> tuple[bool, bool, float]:
    """Without its disk, a setting cannot even start. A card, unlike RAM, cannot be enlarged."""
    ratios = {use.kind: use.needed_bytes / max(use.room_bytes, 1) for use in candidate.short}
    return "scratch" in ratios, "gpu" in ratios, ratios.get("gpu", max(ratios.values()))

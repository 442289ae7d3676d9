"""The order of the queue: fair share with ageing, and backfill. Arithmetic only.

Kueue admits by a Workload's priority, and lets no job pass one of a higher priority that does not
fit. So the order reaches Kueue as priorities.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from .api import GPU

Amounts = Mapping[str, float]

LOW = -100
"""Kueue preempts an admitted job that has this priority."""
AGEING_S = 86400
"""Waiting so long outweighs any past use."""
OPEN_GAP_S = 3600
"""For so long, a job that does not fit may be passed by jobs that could delay it."""
_STARTS_NOW = 1000
_RANKS = 40
"""Those further back share a priority, so that a start does not change hundreds of Workloads."""
_AT_THE_LIMIT = -10
"""Below every other job that waits, since Kueue would keep room for it."""
_ESTIMATED = 100
_NOUNS = {GPU: "GPUs", "cpu": "CPU", "memory": "memory", "pods": "pods"}


@dataclass(frozen=True)
class Job:
    key: str
    user: str
    base: int
    """The priority of its class."""
    preemptible: bool
    needs: Amounts
    created: float
    limit_s: float = math.inf
    gpu_limit: float = math.inf
    """For all jobs of its user that are not preemptible."""
    ends: float | None = None
    """None while it waits, and infinite if nobody knows."""


@dataclass(frozen=True)
class Place:
    priority: int
    position: int | None = None
    why: str = ""
    starts: float | None = None


def arrange(
    jobs: Iterable[Job], capacity: Amounts, shares: Mapping[str, float], now: float
) -> dict[str, Place]:
    """`shares` has each user's part of the lab's recent use."""

    def turn(job: Job) -> tuple[float, ...]:
        return -job.base, shares.get(job.user, 0) - (now - job.created) / AGEING_S, job.created

    waiting, places = [], {}
    schedule = _Schedule(capacity, now)
    for job in jobs:
        if job.ends is None:
            waiting.append(job)
        else:
            # One that is late still holds its room.
            schedule.add(job, now, max(job.ends, now + 1))
            places[job.key] = Place(LOW if job.preemptible else max(job.base, 0))
    blocked: list[Job] = []
    limited: set[str] = set()
    holding = _Schedule(capacity, now, schedule.bookings)
    for position, job in enumerate(sorted(waiting, key=turn), 1):
        start = schedule.earliest(job) if position <= _ESTIMATED else math.inf
        short = holding.short_of(job, now)
        is_limited = not job.preemptible and (job.user in limited or "limit" in short)
        if not (short or is_limited) and _may_pass(job, blocked, holding, start == now, now):
            holding.add(job, now, now + job.limit_s)
            schedule.add(job, now, now + job.limit_s)
            places[job.key] = Place(_STARTS_NOW, position, "it is next", now)
            continue
        if is_limited:
            limited.add(job.user)
            priority, why = min(job.base, _AT_THE_LIMIT), "its member's GPU limit is reached"
        else:
            priority, why = job.base + max(1, _RANKS - len(blocked)), _why(short, len(blocked))
            blocked.append(job)
        schedule.add(job, start, start + job.limit_s)
        places[job.key] = Place(priority, position, why, start if now < start < math.inf else None)
    return places


def _why(short: list[str], ahead: int) -> str:
    if ahead:
        return f"{ahead} job{'s are' if ahead > 1 else ' is'} ahead of it"
    return f"other jobs hold the {' and '.join(_NOUNS[key] for key in short[:2])} that it needs"


def _may_pass(
    job: Job, blocked: list[Job], holding: "_Schedule", delays_nobody: bool, now: float
) -> bool:
    # A preemptible job gives way when the others' turn comes.
    rivals = [other for other in blocked if other.preemptible or not job.preemptible]
    if all(other.base == job.base and now - other.created < OPEN_GAP_S for other in rivals):
        return True
    # Of one whose start nobody knows, nobody can say that it is not delayed.
    return delays_nobody and holding.earliest(rivals[0]) < math.inf


class _Schedule:
    """Which jobs hold room, from when until when."""

    def __init__(
        self, capacity: Amounts, now: float, bookings: Iterable[tuple[Job, float, float]] = ()
    ) -> None:
        self._capacity, self._now, self.bookings = capacity, now, list(bookings)

    def add(self, job: Job, start: float, end: float) -> None:
        if start < math.inf:
            self.bookings.append((job, start, end))

    def short_of(self, job: Job, at: float) -> list[str]:
        """The resources that it would lack then, and `limit` for its member's."""
        others = [
            other
            for other, start, end in self.bookings
            if start <= at < end and (job.preemptible or not other.preemptible)
        ]
        short = [
            key
            for key in _NOUNS
            if job.needs.get(key)
            # Sums of fractions are not exact.
            and sum(each.needs.get(key, 0) for each in (job, *others)) > self._capacity[key] + 1e-6
        ]
        own = (each for each in (job, *others) if each.user == job.user)
        return short + ["limit"] * (sum(each.needs.get(GPU, 0) for each in own) > job.gpu_limit)

    def earliest(self, job: Job) -> float:
        """From when it fits for as long as it may run."""
        starts = {start for _, start, _ in self.bookings}
        lacks: dict[float, bool] = {}
        for at in sorted({self._now, *(end for *_, end in self.bookings)}):
            for moment in at, *(start for start in starts if at < start < at + job.limit_s):
                if moment not in lacks:
                    lacks[moment] = moment < math.inf and bool(self.short_of(job, moment))
                if lacks[moment]:
                    break
            else:
                return at
        return math.inf

"""Who has used how much, from the accounts that the queue's keeper writes on /shared."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal, TypeVar

from pydantic import BaseModel

from zerolab.errors import UsageError
from zerolab.jobs.storage.files import Files
from zerolab.lab.problems import BadValueError
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import SHARED
from zerolab.lab.units import parse_duration
from zerolab.plan.spaces import COMMON, MEMBERS, MODELS, RECORDS

Unit = Literal["day", "week", "month"]
_PODS, _STORAGE = (f"{SHARED}/{RECORDS}/{name}" for name in ("usage", "storage"))


class Held(BaseModel):
    """By one pod."""

    pod: str
    user: str
    job: str
    gpus: int
    cpu: float
    start: float
    end: float


class Stored(BaseModel):
    time: float
    user: str
    bytes: int


class _Running(BaseModel):
    pods: dict[str, Held]


@dataclass(frozen=True)
class Usage:
    gpu_hours: float
    cpu_hours: float
    jobs: int
    storage_bytes: int
    """At the period's end."""


_Line = TypeVar("_Line", Held, Stored)


@dataclass(frozen=True)
class Accounts:
    held: list[Held]
    stored: list[Stored]
    """Oldest first."""

    @property
    def first(self) -> float | None:
        return min(
            itertools.chain((h.start for h in self.held), (s.time for s in self.stored)),
            default=None,
        )

    def between(self, since: float, until: float) -> dict[str, Usage]:
        sizes = {line.user: line.bytes for line in self.stored if line.time <= until}
        parts = defaultdict(list)
        for line in self.held:
            if line.start < until and line.end >= since:
                hours = max(0, min(line.end, until) - max(line.start, since)) / 3600
                parts[line.user].append((line, hours))
        return {
            user: Usage(
                round(math.fsum(line.gpus * hours for line, hours in parts[user]), 6),
                round(math.fsum(line.cpu * hours for line, hours in parts[user]), 6),
                len({line.job for line, _ in parts[user]}),
                sizes.get(user, 0),
            )
            for user in sorted({*sizes, *parts})
        }


def _lines(files: Files, folder: str, kind: type[_Line], since: float) -> Iterator[_Line]:
    month = datetime.fromtimestamp(since, UTC).strftime("%Y-%m")
    for entry in files.listing(folder) if files.stat(folder) else ():
        if entry.name.endswith(".jsonl") and entry.name >= month:
            for text in files.tail(f"{folder}/{entry.name}").splitlines():
                with contextlib.suppress(ValueError):  # a full disk may have cut one
                    yield kind.model_validate_json(text)


def read_accounts(files: Files, since: float = 0) -> Accounts:
    # In this order, so that a pod which ends meanwhile is in one of them.
    running = _Running.model_validate_json(files.tail(f"{_PODS}/running.json") or '{"pods": {}}')
    held = running.pods | {line.pod: line for line in _lines(files, _PODS, Held, since)}
    return Accounts(list(held.values()), list(_lines(files, _STORAGE, Stored, 0)))


def with_storage_now(accounts: Accounts, files: Files, now: float) -> Accounts:
    """The keeper adds up files now and then. This adds up those that the user can see."""

    def sizes(folder: str) -> dict[str, int | None]:
        entries = files.listing(folder, with_sizes=True) if files.stat(folder) else []
        return {entry.name: entry.size if entry.counted else None for entry in entries}

    published = sizes(f"{SHARED}/{COMMON}")
    if files.user == ADMINISTRATOR:
        parts = {user: [size] for user, size in sizes(f"{SHARED}/{MEMBERS}").items()}
    else:
        parts = {
            files.user: [s for name, s in sizes(SHARED).items() if name not in (COMMON, MODELS)]
        }
    fresh = [
        Stored(time=now, user=user, bytes=sum(filter(None, whole)))
        for user, own in parts.items()
        if None not in (whole := [*own, published.get(user, 0)])
    ]
    return Accounts(accounts.held, [*accounts.stored, *fresh])


def moment(option: str, written: str, now: float) -> float:
    """A date or a time in this computer's zone, a month, a year, or so long ago."""
    text = written.strip()
    with contextlib.suppress(BadValueError):
        return now - parse_duration(text)
    with contextlib.suppress(ValueError, OverflowError):
        return max(
            0, datetime.fromisoformat(text + {4: "-01-01", 7: "-01"}.get(len(text), "")).timestamp()
        )
    raise UsageError(
        f"{option}: {written!r} is not a date or a length of time",
        "write it like 2027-01-31, 2027-01 or 30d",
    )


def periods(since: float, until: float, unit: Unit) -> list[tuple[str, float, float]]:
    """Each with the date of its first day, in this computer's zone. A week starts on Monday."""
    day = datetime.fromtimestamp(since).replace(hour=0, minute=0, second=0, microsecond=0)
    day -= timedelta({"day": 0, "week": day.weekday(), "month": day.day - 1}[unit])
    found = []
    while day.timestamp() < until:
        after = day + timedelta({"day": 1, "week": 7, "month": 31}[unit])
        after = after.replace(day=1) if unit == "month" else after
        found.append((str(day.date()), max(since, day.timestamp()), min(until, after.timestamp())))
        day = after
    return found

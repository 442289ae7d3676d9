"""Writes down when a submission starts, is preempted or ends, for its owner's notifier.

The keeper sends nothing itself: an address is a member's text, and this pod reads all files.
"""

from collections.abc import Mapping
from pathlib import Path

from . import ledger
from .api import Object, only


class News:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "news"
        self._known: Object = ledger.read(self._folder / ".known.json")

    def note(self, jobs: Mapping[str, Object], now: float) -> None:
        """Each open job has `user`, `run`, `submission` and `event`, which is None at first."""
        ended = {key: {**job, "event": "ended"} for key, job in self._known.items()}
        for key, job in {**ended, **jobs}.items():
            if job["event"] not in (None, self._known.get(key, {}).get("event")):
                line = {"time": now, **only(job, "run", "submission", "event")}
                ledger.append(self._folder / f"{job['user']}.jsonl", line)
        if jobs != self._known:
            self._known = dict(jobs)
            ledger.replace(self._folder / ".known.json", self._known)

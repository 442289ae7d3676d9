"""A submission, and what its folder says of its state."""

import contextlib
import json
import secrets
import time
from dataclasses import dataclass, replace
from typing import Any

from zerolab.jobs.storage.files import Files
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import SHARED
from zerolab.training.contract.folder import (
    CONTRACT_FOLDER,
    DATA_FILE,
    LOG_FILE,
    METRICS_FILE,
    MODEL_FOLDER,
)
from zerolab.training.contract.formats import read_job
from zerolab.training.contract.jobs import Job
from zerolab.training.contract.results import DataReport, Result
from zerolab.training.errors import RunError

RUNS = f"{SHARED}/runs"
RECENT_METRICS_BYTES = 2**15


def new_id() -> str:
    """Sorts by time."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


@dataclass(frozen=True)
class Ref:
    run: str
    id: str
    root: str = RUNS

    @property
    def folder(self) -> str:
        return f"{self.root}/{self.run}/{self.id}"


@dataclass(frozen=True)
class State:
    ref: Ref
    status: str
    """`starting`, `running`, `succeeded`, `failed` or `stopped`."""
    message: str
    recent: list[dict[str, Any]]
    """The last lines of metrics.jsonl."""
    export: str = MODEL_FOLDER
    queued: bool = False
    """It is `starting`, and has no pods yet."""
    stepped_down: tuple[str, ...] = ()
    data: DataReport | None = None
    """Once its data is tokenised."""

    @property
    def ended(self) -> bool:
        return self.status not in ("starting", "running")

    @property
    def last(self) -> dict[str, Any]:
        return self.recent[-1] if self.recent else {}

    @property
    def seconds_left(self) -> float | None:
        if self.ended or not self.recent:
            return None
        pace = sum(line["seconds"] for line in self.recent[-10:]) / len(self.recent[-10:])
        return float(pace * (self.last["total_steps"] - self.last["step"]))

    def as_json(self) -> dict[str, Any]:
        folder = self.ref.folder
        return {
            "status": self.status,
            "queued": self.queued,
            "run": self.ref.run,
            "submission": self.ref.id,
            "steps": self.last.get("step", 0),
            "total_steps": self.last.get("total_steps"),
            "loss": self.last.get("loss"),
            "message": self.message,
            "stepped_down": list(self.stepped_down),
            "data": self.data.model_dump(mode="json") if self.data else None,
            "metrics_path": f"{folder}/{METRICS_FILE}",
            "log_path": f"{folder}/{LOG_FILE}",
            "model_path": f"{folder}/{self.export}" if self.status == "succeeded" else None,
        }


def parse_metrics(tail: bytes) -> list[dict[str, Any]]:
    records = []
    for line in tail.splitlines():
        with contextlib.suppress(ValueError):  # the first and last lines may be cut
            records.append(json.loads(line))
    return records


def state_of(ref: Ref, result: bytes, metrics: bytes, waiting: str) -> State:
    recent = parse_metrics(metrics)
    if result:
        ended = Result.model_validate_json(result)
        state = State(ref, ended.status, ended.error or "", recent, ended.export)
        return replace(state, stepped_down=ended.stepped_down, data=ended.data)
    return State(ref, "running", "", recent) if recent else State(ref, "starting", waiting, [])


def with_data(files: Files, state: State) -> State:
    """Only a result that the run has written itself has the counts."""
    if state.data or state.queued:
        return state
    with contextlib.suppress(ValueError):  # there is none yet
        counted = files.tail(f"{state.ref.folder}/{DATA_FILE}")
        return replace(state, data=DataReport.model_validate_json(counted))
    return state


def submitted_run(files: Files, ref: Ref) -> dict[str, Any]:
    """Its run.json as it is, for the keys that all formats share. One that was cut off has none."""
    return dict(json.loads(files.tail(f"{ref.folder}/{CONTRACT_FOLDER}/run.json") or "{}"))


def submitted_job(files: Files, ref: Ref) -> Job | None:
    """None if its run.json is missing, damaged, or from a later release."""
    with contextlib.suppress(ValueError, RunError):
        return read_job(files.tail(f"{ref.folder}/{CONTRACT_FOLDER}/run.json"))
    return None


def user_of(files: Files, ref: Ref) -> str:
    return str((submitted_run(files, ref).get("submission") or {}).get("user", ADMINISTRATOR))

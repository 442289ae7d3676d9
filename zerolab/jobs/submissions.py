"""A submission, and what its folder says of its state."""

import calendar
import contextlib
import functools
import itertools
import json
import math
import secrets
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat

from zerolab.errors import ZerolabError
from zerolab.jobs.storage.files import Files
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import SHARED
from zerolab.plan.spaces import namespace_of, seen_by
from zerolab.training.contract import checkpoint_files, events
from zerolab.training.contract.events import Event, Phase, Restart
from zerolab.training.contract.folder import (
    CHECKPOINT_FOLDER,
    CONTRACT_FOLDER,
    DATA_FILE,
    EVALUATION_FILE,
    EVENTS_FILE,
    LOG_FILE,
    METRICS_FILE,
    MODEL_FOLDER,
    READY_FILE,
    RESULT_FILE,
)
from zerolab.training.contract.formats import read_job
from zerolab.training.contract.jobs import Job, Train
from zerolab.training.contract.results import DataReport, Result
from zerolab.training.contract.spec import Contract, TrainContract
from zerolab.training.errors import RunError

RUNS = f"{SHARED}/runs"
OPEN = ("running", "restarting", "starting", "preempted", "queued")
"""The words for a submission that has not ended."""
_RECENT_METRICS_BYTES = 2**15
_EVALUATIONS_BYTES = _EVENTS_BYTES = _RECORD_BYTES = 2**18
_ID_TIME = "%Y%m%d-%H%M%S"


@functools.cache
def runs_of(owner: str, viewer: str) -> str:
    return seen_by(viewer, owner, RUNS)


def new_id() -> str:
    """Sorts by time."""
    return f"{time.strftime(_ID_TIME, time.gmtime())}-{secrets.token_hex(2)}"


def timestamp(at: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at))


@dataclass(frozen=True)
class Ref:
    run: str
    id: str
    root: str = RUNS
    """As whoever asks sees it."""
    user: str = ADMINISTRATOR
    """In whose space it is."""

    @property
    def namespace(self) -> str:
        return namespace_of(self.user)

    @property
    def submitted_at(self) -> float | None:
        with contextlib.suppress(ValueError):  # a folder that was renamed
            return calendar.timegm(time.strptime(self.id[:15], _ID_TIME))
        return None

    @property
    def folder(self) -> str:
        return f"{self.root}/{self.run}/{self.id}"


@dataclass(frozen=True)
class State:
    ref: Ref
    status: str
    """One of `OPEN`, or `succeeded`, `failed` or `stopped`."""
    message: str
    recent: list[dict[str, Any]]
    """The last lines of metrics.jsonl."""
    export: str = MODEL_FOLDER
    stepped_down: tuple[str, ...] = ()
    data: DataReport | None = None
    """Once its data is tokenised."""
    held_out: dict[int, float] = field(default_factory=dict)
    """The held-out losses, by step."""
    exported_step: int | None = None
    events: tuple[Event, ...] = ()
    ended_at: float | None = None
    starts_at: float | None = None
    """Of one that waits, where that can be estimated."""

    @property
    def ended(self) -> bool:
        return self.status not in OPEN

    def require_open(self) -> None:
        if self.ended:
            cause = f" ({self.message})" if self.message else ""
            raise ZerolabError(
                f"{self.ref.run} {self.ref.id} has ended already: {self.status}{cause}"
            )

    @property
    def queued(self) -> bool:
        return self.status in ("queued", "preempted")

    @property
    def restarts(self) -> list[Restart]:
        return [event.restart for event in self.events if event.restart]

    @property
    def restart_lines(self) -> list[str]:
        return [
            f"Restarted from {f'step {each.step}' if each.step else 'the beginning'}: {each.cause}."
            for each in self.restarts
        ]

    @property
    def waited_and_elapsed_s(self) -> tuple[int | None, int | None]:
        """It waits until its program begins, and while it is preempted."""
        submitted, end = self.ref.submitted_at, self.ended_at if self.ended else time.time()
        if not (submitted and end) or (self.recent and not self.events):
            return None, None
        pairs = itertools.pairwise([*(event.time for event in self.events), end])
        elapsed = sum(
            max(0, until - since)
            for event, (since, until) in zip(self.events, pairs, strict=True)
            if event.phase != Phase.WAITING
        )
        return round(max(0, end - submitted - elapsed)), round(elapsed) if self.events else None

    @property
    def last(self) -> dict[str, Any]:
        return self.recent[-1] if self.recent else {}

    @property
    def held_out_loss(self) -> float | None:
        """Of the export, or else the newest."""
        newest = max(self.held_out, default=0)
        loss = self.held_out.get(self.exported_step or newest)
        return None if loss == math.inf else loss

    @property
    def seconds_left(self) -> float | None:
        if self.status != "running" or not self.recent:
            return None
        pace = sum(line["seconds"] for line in self.recent[-10:]) / len(self.recent[-10:])
        return float(pace * (self.last["total_steps"] - self.last["step"]))

    def as_json(self) -> dict[str, Any]:
        folder, (waited_s, elapsed_s) = self.ref.folder, self.waited_and_elapsed_s
        return {
            "status": self.status,
            "queued": self.queued,
            "run": self.ref.run,
            "submission": self.ref.id,
            "steps": self.last.get("step", 0),
            "total_steps": self.last.get("total_steps"),
            "loss": self.last.get("loss"),
            "held_out_loss": self.held_out_loss,
            "metrics": self.last.get("metrics", {}),
            "exported_step": self.exported_step,
            "message": self.message,
            "waited_s": waited_s,
            "elapsed_s": elapsed_s,
            "left_s": self.seconds_left and round(self.seconds_left),
            "estimated_start": self.starts_at and timestamp(self.starts_at),
            "restarts": [
                {"time": timestamp(event.time), **event.restart.model_dump()}
                for event in self.events
                if event.restart
            ],
            "stepped_down": list(self.stepped_down),
            "data": self.data.model_dump(mode="json") if self.data else None,
            "metrics_path": f"{folder}/{METRICS_FILE}",
            "log_path": f"{folder}/{LOG_FILE}",
            "model_path": f"{folder}/{self.export}" if self.status == "succeeded" else None,
        }


class _Step(BaseModel, strict=True):
    step: int
    total_steps: int
    loss: FiniteFloat | None
    seconds: FiniteFloat


def parse_metrics(tail: bytes) -> list[dict[str, Any]]:
    records = []
    for line in tail.splitlines():
        with contextlib.suppress(ValueError):  # the first and last lines may be cut
            # Its owner can write anything there, and the administrator's `status` reads it.
            _Step.model_validate_json(line)
            records.append(json.loads(line))
    return records


def recorded_state(files: Files, ref: Ref) -> State:
    """As far as its folder tells. Raises ValueError if its result is damaged."""
    result, metrics, happened, evaluations, counted = files.ends(
        {
            f"{ref.folder}/{RESULT_FILE}": _RECORD_BYTES,
            f"{ref.folder}/{METRICS_FILE}": _RECENT_METRICS_BYTES,
            f"{ref.folder}/{EVENTS_FILE}": _EVENTS_BYTES,
            f"{ref.folder}/{EVALUATION_FILE}": _EVALUATIONS_BYTES,
            f"{ref.folder}/{DATA_FILE}": _RECORD_BYTES,
        }
    )
    state = State(
        ref,
        "running",
        "",
        parse_metrics(metrics),
        held_out=checkpoint_files.held_out_losses(evaluations),
        events=tuple(events.parse(happened)),
    )
    with contextlib.suppress(ValueError):  # there is none yet
        state = replace(state, data=DataReport.model_validate_json(counted))
    if result:
        return ended_with(state, Result.model_validate_json(result))
    if state.events[-1].phase.is_work if state.events else state.recent:
        return state
    return getting_ready(files, state, state.events[-1].phase if state.events else Phase.BEGUN)


def ended_with(state: State, result: Result) -> State:
    return replace(
        state,
        status=result.status,
        message=result.error or "",
        export=result.export,
        stepped_down=result.stepped_down,
        data=result.data or state.data,
        exported_step=result.exported_step,
        ended_at=result.time,
    )


def getting_ready(files: Files, state: State, doing: str) -> State:
    """`starting`, or `restarting` if it has trained or begun again before."""
    if not (state.restarts or any(event.phase.is_work for event in state.events)):
        return replace(state, status="starting", message=str(doing))
    step = resume_step(files, state.ref)
    origin = f"from step {step}" if step else "from the beginning"
    return replace(state, status="restarting", message=f"{origin}: {doing}")


def once_started(files: Files, state: State) -> State:
    """A job that makes no steps has its own word for what it does."""
    if state.recent or not (job := submitted_job(files, state.ref)):
        return state
    path = f"{state.ref.folder}/{READY_FILE}"
    known = job.status_once_started(files.tail(path) if files.stat(path) else None)
    return replace(state, status=known[0], message=known[1]) if known else state


def write_result(files: Files, ref: Ref, result: Result) -> None:
    timed = result.model_copy(update={"time": result.time or round(time.time(), 2)})
    files.write(f"{ref.folder}/{RESULT_FILE}", timed.model_dump_json())


def submitted_run(files: Files, ref: Ref) -> dict[str, Any]:
    """Its run.json as it is, for the keys that all formats share. One that is damaged has none."""
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(files.tail(f"{ref.folder}/{CONTRACT_FOLDER}/run.json")))
    return {}


def submitted_job(files: Files, ref: Ref) -> Job | None:
    """None if its run.json is missing, damaged, or from a later release."""
    with contextlib.suppress(ValueError, RunError):
        return read_job(files.tail(f"{ref.folder}/{CONTRACT_FOLDER}/run.json"))
    return None


def training_contract(files: Files, ref: Ref) -> TrainContract:
    run, config = (
        files.tail(f"{ref.folder}/{CONTRACT_FOLDER}/{name}")
        for name in ("run.json", "ds_config.json")
    )
    try:
        return Contract(read_job(run), json.loads(config)).of_kind(Train)
    except RunError as error:
        raise ZerolabError(str(error)) from None
    except ValueError:
        raise ZerolabError(f"{ref.folder}/{CONTRACT_FOLDER} is damaged") from None


def saved_steps(files: Files, submission_folder: str) -> list[int]:
    folder = f"{submission_folder}/{CHECKPOINT_FOLDER}"
    names = [entry.name for entry in files.listing(folder)] if files.stat(folder) else []
    return sorted(
        checkpoint_files.step_of(Path(name))
        for name in filter(checkpoint_files.is_checkpoint, names)
        if files.stat(f"{folder}/{name}/{checkpoint_files.COMPLETE}")
    )


def resumed_by(files: Files, ref: Ref) -> str | None:
    """The folder of the submission that it continues."""
    resumes = (submitted_run(files, ref).get("submission") or {}).get("resumes")
    return seen_by(files.user, ref.user, resumes) if resumes else None


def resume_step(files: Files, ref: Ref) -> int:
    """Of its newest checkpoint, or of the one that it has resumed. 0 without any."""
    folders = filter(None, (ref.folder, resumed_by(files, ref)))
    steps = (saved_steps(files, folder) for folder in folders)
    return max(next(filter(None, steps), [0]))


def has_unsaved_steps(files: Files, state: State) -> bool:
    """A trial saves nothing."""
    is_trial = (submitted_run(files, state.ref).get("submission") or {}).get("trial")
    is_training = state.status == "running" and state.last and not is_trial
    return bool(is_training and state.last["step"] > resume_step(files, state.ref))


def user_of(files: Files, ref: Ref) -> str:
    """The administrator's folder also has the runs of those who left before 0.2.0."""
    if ref.user != ADMINISTRATOR:
        return ref.user
    return str((submitted_run(files, ref).get("submission") or {}).get("user", ADMINISTRATOR))

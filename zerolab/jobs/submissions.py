"""A submission, and what its folder says of its state."""

import contextlib
import json
import math
import secrets
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from zerolab.errors import ZerolabError
from zerolab.jobs.storage.files import Files
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import SHARED
from zerolab.plan.spaces import namespace_of, seen_by
from zerolab.training.contract import checkpoint_files
from zerolab.training.contract.folder import (
    CHECKPOINT_FOLDER,
    CONTRACT_FOLDER,
    DATA_FILE,
    EVALUATION_FILE,
    LOG_FILE,
    METRICS_FILE,
    MODEL_FOLDER,
)
from zerolab.training.contract.formats import read_job
from zerolab.training.contract.jobs import Job, Train
from zerolab.training.contract.results import DataReport, Result
from zerolab.training.contract.spec import Contract, TrainContract
from zerolab.training.errors import RunError

RUNS = f"{SHARED}/runs"
RECENT_METRICS_BYTES = 2**15
_EVALUATIONS_BYTES = 2**18


def runs_of(owner: str, viewer: str) -> str:
    return seen_by(viewer, owner, RUNS)


def new_id() -> str:
    """Sorts by time."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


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
    held_out: dict[int, float] = field(default_factory=dict)
    """The held-out losses, by step."""
    exported_step: int | None = None

    @property
    def ended(self) -> bool:
        return self.status not in ("starting", "running")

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
            "held_out_loss": self.held_out_loss,
            "metrics": self.last.get("metrics", {}),
            "exported_step": self.exported_step,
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
            if isinstance(record := json.loads(line), dict):
                records.append(record)
    return records


def state_of(ref: Ref, result: bytes, metrics: bytes, waiting: str) -> State:
    recent = parse_metrics(metrics)
    if result:
        ended = Result.model_validate_json(result)
        state = State(ref, ended.status, ended.error or "", recent, ended.export)
        kept = {key: getattr(ended, key) for key in ("stepped_down", "data", "exported_step")}
        return replace(state, **kept)
    return State(ref, "running", "", recent) if recent else State(ref, "starting", waiting, [])


def with_data(files: Files, state: State) -> State:
    """Adds the held-out losses, and the counts, which only the run's own result has."""
    if not state.queued:
        evaluations = files.tail(f"{state.ref.folder}/{EVALUATION_FILE}", -_EVALUATIONS_BYTES)
        state = replace(state, held_out=checkpoint_files.held_out_losses(evaluations))
    if state.data or state.queued:
        return state
    with contextlib.suppress(ValueError):  # there is none yet
        counted = files.tail(f"{state.ref.folder}/{DATA_FILE}")
        return replace(state, data=DataReport.model_validate_json(counted))
    return state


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

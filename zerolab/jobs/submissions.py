"""What has become of a submission. Its folder is the record; the RayJob adds what is happening."""

import contextlib
import json
import secrets
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.files import Files
from zerolab.jobs.maintenance import describe, in_maintenance
from zerolab.jobs.pod_states import crash_loop, trouble, waiting_for, why_failed
from zerolab.jobs.queue import is_active, is_waiting, read_queue
from zerolab.jobs.rayjob import RAYJOBS, job_name
from zerolab.kube import ApiError, Kube, Object, path_of
from zerolab.lab.problems import suggest
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import SHARED
from zerolab.plan.published import NAMESPACE, RUN_LABEL, SUBMISSION_LABEL, USER_LABEL
from zerolab.training.contract.folder import (
    CONTRACT_FOLDER,
    LOG_FILE,
    METRICS_FILE,
    MODEL_FOLDER,
    READY_FILE,
    RESULT_FILE,
)
from zerolab.training.contract.results import Result
from zerolab.training.contract.spec import Contract, RunSpec

RUNS = f"{SHARED}/runs"
RECENT_METRICS_BYTES = 2**15
_KEEP_ENDED = timedelta(days=7)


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

    @property
    def job_path(self) -> str:
        return path_of(RAYJOBS, NAMESPACE, job_name(self.run, self.id))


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
        return State(ref, ended.status, ended.error or "", recent, ended.export)
    return State(ref, "running", "", recent) if recent else State(ref, "starting", waiting, [])


def find_submissions(files: Files, which: str | None) -> list[Ref]:
    """Those of a run, or the one with that id, or all. Oldest first."""
    runs = [entry.name for entry in files.listing(RUNS) if entry.folder] if files.stat(RUNS) else []
    refs = [
        Ref(run, entry.name)
        for run in runs
        for entry in files.listing(f"{RUNS}/{run}")
        if entry.folder
    ]
    refs.sort(key=lambda ref: ref.id)
    found = [ref for ref in refs if which in (None, ref.run, ref.id)]
    if which and not found:
        names = [*runs, *(ref.id for ref in refs[-3:])]
        fix = suggest(which, names) if names else "start a run with `zerolab train`"
        raise UsageError(f"{which} is neither a submitted run nor a submission", fix)
    return found


def submitted_run(files: Files, ref: Ref) -> dict[str, Any]:
    """Its run.json, which a submission that was cut off may lack."""
    return dict(json.loads(files.tail(f"{ref.folder}/{CONTRACT_FOLDER}/run.json") or "{}"))


def user_of(files: Files, ref: Ref) -> str:
    return str((submitted_run(files, ref).get("submission") or {}).get("user", ADMINISTRATOR))


def find_submission(files: Files, which: str | None, user: str | None = None) -> Ref:
    """The newest of `find_submissions`. Two people may use one name, so the user's come first."""
    if not (found := find_submissions(files, which)):
        raise UsageError(
            "nothing has been submitted to this lab", "start a run with `zerolab train`"
        )
    own = (ref for ref in reversed(found) if user and user_of(files, ref) == user)
    return next(own, found[-1])


def _has_succeeded(job: Object) -> bool:
    return bool(job.get("status", {}).get("jobStatus") == "SUCCEEDED")


def _result_of(kube: Kube, files: Files, ref: Ref, job: Object) -> Result:
    """Of an ended job that left none, or whose file NFS does not show yet."""
    if not _has_succeeded(job):
        return Result(status="failed", error=why_failed(kube, job))
    run = submitted_run(files, ref)
    export = Contract(RunSpec(**run), {}).export if run else MODEL_FOLDER
    return Result(status="succeeded", export=export)


def look(kube: Kube, files: Files, ref: Ref) -> State:
    # In this order, so that a job that ends in between is not taken for one that left no result.
    job = kube.find(ref.job_path)
    result = files.tail(f"{ref.folder}/{RESULT_FILE}")
    metrics = files.tail(f"{ref.folder}/{METRICS_FILE}", -RECENT_METRICS_BYTES)
    status = (job or {}).get("status", {})
    if not result and job is None:
        result = Result(status="stopped", error="its RayJob is gone").model_dump_json().encode()
    elif not result and job and (_has_succeeded(job) or not is_active(job)):
        result = _result_of(kube, files, ref, job).model_dump_json().encode()
    if result:
        return state_of(ref, result, metrics, "")
    assert job
    if is_waiting(job):
        reasons = (entry.why for entry in read_queue(kube) if entry.submission == ref.id)
        why = f"waiting in the queue: {next(reasons, '') or 'it is next'}"
        return State(ref, "starting", why, parse_metrics(metrics), queued=True)
    pods = kube.items(path_of("pods", NAMESPACE), f"{SUBMISSION_LABEL}={ref.id}")
    if any("nodeName" not in pod["spec"] for pod in pods) and (away := in_maintenance(kube)):
        why = f"waiting for a node: {describe(away)}"
        return State(ref, "starting", why, parse_metrics(metrics))
    if metrics:
        return State(ref, "running", trouble(pods), parse_metrics(metrics))
    if crash := crash_loop(kube, pods):
        # KubeRay would restart it until the deadline, while the other pods hold their GPUs.
        with contextlib.suppress(ApiError):  # it is another member's
            _end(kube, files, ref, Result(status="failed", error=crash))
        return State(ref, "failed", crash, [])
    run = submitted_run(files, ref) if status.get("jobStatus") == "RUNNING" else {}
    if run.get("script"):
        return State(ref, "running", trouble(pods), [])
    if run.get("serving"):
        if files.stat(f"{ref.folder}/{READY_FILE}"):
            return State(ref, "running", trouble(pods) or "serving", [])
        return State(ref, "starting", trouble(pods) or "loading the model", [])
    return State(ref, "starting", waiting_for(pods, status), [])


def stop(kube: Kube, files: Files, ref: Ref) -> State:
    """Deletes the RayJob and its pods. The folder stays, checkpoints and all."""
    if (state := look(kube, files, ref)).ended:
        raise ZerolabError(f"{ref.run} {ref.id} has ended already: {state.status}")
    _end(kube, files, ref, Result(status="stopped"))
    return look(kube, files, ref)


def ref_of(job: Object) -> Ref | None:
    """None for a RayJob made by hand."""
    labels = job["metadata"].get("labels", {})
    if not {RUN_LABEL, SUBMISSION_LABEL} <= labels.keys():
        return None
    return Ref(labels[RUN_LABEL], labels[SUBMISSION_LABEL])


def remove_old_jobs(kube: Kube, files: Files, user: str) -> None:
    """KubeRay keeps an ended RayJob and its submitter's pod, and each slows every listing."""
    oldest = datetime.now(UTC) - _KEEP_ENDED
    for job in kube.items(path_of(RAYJOBS, NAMESPACE), f"{USER_LABEL}={user}"):
        ended, ref = job.get("status", {}).get("endTime"), ref_of(job)
        if not (ref and ended) or is_active(job) or datetime.fromisoformat(ended) > oldest:
            continue
        # Only the RayJob knows why a run that left no result has ended.
        if files.stat(ref.folder) and not files.stat(path := f"{ref.folder}/{RESULT_FILE}"):
            files.write(path, _result_of(kube, files, ref, job).model_dump_json())
        kube.find(ref.job_path, "DELETE", propagationPolicy="Background")


def _end(kube: Kube, files: Files, ref: Ref, result: Result) -> None:
    kube.find(ref.job_path, "DELETE", propagationPolicy="Background")
    files.write(f"{ref.folder}/{RESULT_FILE}", result.model_dump_json())

"""A submission's state on a lab. Its folder is the record; the job adds what is happening."""

import math
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from pydantic import ValidationError

from zerolab.jobs.backends.cluster.job_objects import (
    delete_job,
    ended_at,
    find_job,
    has_succeeded,
    is_active,
    is_waiting,
    list_jobs,
    ref_of,
    seconds_allowed,
)
from zerolab.jobs.backends.cluster.maintenance import describe, in_maintenance
from zerolab.jobs.backends.cluster.pod_states import (
    crash_loop,
    current_pods,
    have_run_since,
    trouble,
    waiting_for,
    why_failed,
)
from zerolab.jobs.backends.cluster.queue import Entry, read_queue
from zerolab.jobs.storage.files import Files
from zerolab.jobs.submissions import (
    Ref,
    State,
    ended_with,
    getting_ready,
    once_started,
    recorded_state,
    resume_step,
    submitted_job,
    write_result,
)
from zerolab.kube import Kube, Object
from zerolab.lab.units import format_duration
from zerolab.plan.published import USER_LABEL
from zerolab.training.contract.folder import (
    MODEL_FOLDER,
    READY_FILE,
    RESULT_FILE,
)
from zerolab.training.contract.results import Result

_KEEP_ENDED = timedelta(days=7)


def _result_of(kube: Kube, files: Files, ref: Ref, job: Object) -> Result:
    """Of an ended job that left none, or whose file NFS does not show yet."""
    time = (ended := ended_at(job)) and datetime.fromisoformat(ended).timestamp()
    if not has_succeeded(job):
        return Result(status="failed", error=why_failed(kube, job), time=time or None)
    export = submitted.export if (submitted := submitted_job(files, ref)) else MODEL_FOLDER
    return Result(status="succeeded", export=export, time=time or None)


def look(kube: Kube, files: Files, ref: Ref, queue: list[Entry] | None = None) -> State:
    """`queue` is for a caller that has read it already."""
    try:
        return _look(kube, files, ref, queue)
    except ValidationError:  # its owner can write anything there
        return State(ref, "failed", f"{ref.folder} has a damaged {RESULT_FILE} or {READY_FILE}", [])


def _look(kube: Kube, files: Files, ref: Ref, queue: list[Entry] | None) -> State:
    if (state := recorded_state(files, ref)).ended:
        return state
    job = find_job(kube, ref)
    if job is None or has_succeeded(job) or not is_active(job):
        if (state := recorded_state(files, ref)).ended:  # in the meantime
            return state
        gone = Result(status="stopped", error="its job is gone")
        return ended_with(state, _result_of(kube, files, ref, job) if job else gone)
    if is_waiting(job):
        entries = read_queue(kube) if queue is None else queue
        return _waiting(files, state, next((e for e in entries if e.submission == ref.id), None))
    pods = current_pods(kube, ref, job)
    if any("nodeName" not in pod["spec"] for pod in pods) and (away := in_maintenance(kube)):
        return getting_ready(files, state, f"waiting for a node: {describe(away)}")
    if not state.recent and (crash := crash_loop(kube, pods)):
        # KubeRay would restart it until the deadline, while the other pods hold their GPUs.
        end(kube, files, ref, result := Result(status="failed", error=crash))
        return ended_with(state, result)
    if not state.events:
        return state if state.recent else getting_ready(files, state, waiting_for(pods, job))
    # What its folder says is of the pods that it had then.
    since = state.events[-1].time
    if not have_run_since(pods, job, since, with_workers=state.status == "running"):
        return getting_ready(files, state, waiting_for(pods, job))
    if (state := once_started(files, state)).status != "running" and (reason := trouble(pods)):
        return getting_ready(files, state, reason)
    if (allowed_s := seconds_allowed(job)) < (state.seconds_left or 0):
        in_time = format_duration(60 * math.ceil(allowed_s / 60) or 60)
        return replace(
            state, message=f"its time limit will end it in {in_time}, before its last step"
        )
    return state


def _waiting(files: Files, state: State, entry: Entry | None) -> State:
    why = entry.why if entry and entry.why else "it is next"
    starts = entry and entry.estimated_start
    state = replace(state, starts_at=datetime.fromisoformat(starts).timestamp() if starts else None)
    if not entry or entry.status != "preempted":
        return replace(state, status="queued", message=f"waiting in the queue: {why}")
    if state.events and state.events[-1].phase.is_work:
        return replace(state, status="preempted", message="saving a checkpoint, if it can")
    origin = f" from step {step}" if (step := resume_step(files, state.ref)) else ""
    return replace(state, status="preempted", message=f"waiting to go on{origin}: {why}")


def stop(kube: Kube, files: Files, ref: Ref) -> State:
    """Deletes the job and its pods. The folder stays, checkpoints and all."""
    state = look(kube, files, ref)
    if state.ended and (job := find_job(kube, ref)) and is_active(job):
        # Its owner can write a result, and a program can hang after writing one.
        delete_job(kube, job)
        return state
    state.require_open()
    end(kube, files, ref, Result(status="stopped"))
    return look(kube, files, ref)


def remove_old_jobs(kube: Kube, files: Files, user: str, kept: timedelta = _KEEP_ENDED) -> None:
    """An ended job stays, with a pod, and each slows every listing."""
    oldest = datetime.now(UTC) - kept
    for job in list_jobs(kube, f"{USER_LABEL}={user}"):
        ended, ref = ended_at(job), ref_of(job, files.user)
        if not (ref and ended) or is_active(job) or datetime.fromisoformat(ended) > oldest:
            continue
        # Only the job knows why a run that left no result has ended.
        if files.stat(ref.folder) and not files.stat(f"{ref.folder}/{RESULT_FILE}"):
            write_result(files, ref, _result_of(kube, files, ref, job))
        delete_job(kube, job)


def end(kube: Kube, files: Files, ref: Ref, result: Result) -> None:
    if job := find_job(kube, ref):
        delete_job(kube, job)
    write_result(files, ref, result)

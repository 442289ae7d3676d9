"""A submission's state on a lab. Its folder is the record; the job adds what is happening."""

from datetime import UTC, datetime, timedelta

from pydantic import ValidationError

from zerolab.errors import ZerolabError
from zerolab.jobs.backends.cluster.job_objects import (
    delete_job,
    ended_at,
    find_job,
    has_started,
    has_succeeded,
    is_active,
    is_plain,
    is_waiting,
    list_jobs,
    ref_of,
)
from zerolab.jobs.backends.cluster.maintenance import describe, in_maintenance
from zerolab.jobs.backends.cluster.pod_states import (
    crash_loop,
    pods_of,
    trouble,
    waiting_for,
    why_failed,
)
from zerolab.jobs.backends.cluster.queue import read_queue
from zerolab.jobs.storage.files import Files
from zerolab.jobs.submissions import (
    RECENT_METRICS_BYTES,
    Ref,
    State,
    parse_metrics,
    state_of,
    submitted_job,
    with_data,
)
from zerolab.kube import Kube, Object
from zerolab.plan.published import USER_LABEL
from zerolab.training.contract.folder import (
    METRICS_FILE,
    MODEL_FOLDER,
    READY_FILE,
    RESULT_FILE,
)
from zerolab.training.contract.results import Result

_KEEP_ENDED = timedelta(days=7)


def _result_of(kube: Kube, files: Files, ref: Ref, job: Object) -> Result:
    """Of an ended job that left none, or whose file NFS does not show yet."""
    if not has_succeeded(job):
        return Result(status="failed", error=why_failed(kube, job))
    submitted = submitted_job(files, ref)
    return Result(status="succeeded", export=submitted.export if submitted else MODEL_FOLDER)


def look(kube: Kube, files: Files, ref: Ref) -> State:
    try:
        return with_data(files, _look(kube, files, ref))
    except ValidationError:  # its owner can write anything there
        return State(ref, "failed", f"{ref.folder}/{RESULT_FILE} is damaged", [])


def _look(kube: Kube, files: Files, ref: Ref) -> State:
    # In this order, so that a job that ends in between is not taken for one that left no result.
    job = find_job(kube, ref)
    result = files.tail(f"{ref.folder}/{RESULT_FILE}")
    metrics = files.tail(f"{ref.folder}/{METRICS_FILE}", -RECENT_METRICS_BYTES)
    if not result and job is None:
        result = Result(status="stopped", error="its job is gone").model_dump_json().encode()
    elif not result and job and (has_succeeded(job) or not is_active(job)):
        result = _result_of(kube, files, ref, job).model_dump_json().encode()
    if result:
        return state_of(ref, result, metrics, "")
    assert job
    if is_waiting(job):
        reasons = (entry.why for entry in read_queue(kube) if entry.submission == ref.id)
        why = f"waiting in the queue: {next(reasons, '') or 'it is next'}"
        return State(ref, "starting", why, parse_metrics(metrics), queued=True)
    pods = pods_of(kube, ref)
    if is_plain(job):  # which keeps the pods that it has replaced
        pods = sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])[-1:]
    if any("nodeName" not in pod["spec"] for pod in pods) and (away := in_maintenance(kube)):
        why = f"waiting for a node: {describe(away)}"
        return State(ref, "starting", why, parse_metrics(metrics))
    if metrics:
        return State(ref, "running", trouble(pods), parse_metrics(metrics))
    if crash := crash_loop(kube, pods):
        # KubeRay would restart it until the deadline, while the other pods hold their GPUs.
        _end(kube, files, ref, Result(status="failed", error=crash))
        return State(ref, "failed", crash, [])
    if has_started(job) and (submitted := submitted_job(files, ref)):
        is_ready = bool(files.stat(f"{ref.folder}/{READY_FILE}"))
        if known := submitted.status_once_started(is_ready):
            return State(ref, known[0], trouble(pods) or known[1], [])
    return State(ref, "starting", waiting_for(pods, job), [])


def stop(kube: Kube, files: Files, ref: Ref) -> State:
    """Deletes the job and its pods. The folder stays, checkpoints and all."""
    if (state := look(kube, files, ref)).ended:
        raise ZerolabError(f"{ref.run} {ref.id} has ended already: {state.status}")
    _end(kube, files, ref, Result(status="stopped"))
    return look(kube, files, ref)


def remove_old_jobs(kube: Kube, files: Files, user: str, kept: timedelta = _KEEP_ENDED) -> None:
    """An ended job stays, with a pod, and each slows every listing."""
    oldest = datetime.now(UTC) - kept
    for job in list_jobs(kube, f"{USER_LABEL}={user}"):
        ended, ref = ended_at(job), ref_of(job, files.user)
        if not (ref and ended) or is_active(job) or datetime.fromisoformat(ended) > oldest:
            continue
        # Only the job knows why a run that left no result has ended.
        if files.stat(ref.folder) and not files.stat(path := f"{ref.folder}/{RESULT_FILE}"):
            files.write(path, _result_of(kube, files, ref, job).model_dump_json())
        delete_job(kube, job)


def _end(kube: Kube, files: Files, ref: Ref, result: Result) -> None:
    if job := find_job(kube, ref):
        delete_job(kube, job)
    files.write(f"{ref.folder}/{RESULT_FILE}", result.model_dump_json())

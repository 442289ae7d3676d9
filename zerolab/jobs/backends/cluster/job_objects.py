"""The two kinds of object that a job may be, read alike: a RayJob, or a plain Job."""

import math
import time
from collections.abc import Iterator
from datetime import datetime

from zerolab.jobs.backends.cluster.connect import in_reach
from zerolab.jobs.submissions import Ref, runs_of
from zerolab.kube import Kube, Object, condition, path_of
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.plan.published import (
    ENDED_LABEL,
    NEVER_ANNOTATION,
    RUN_LABEL,
    SUBMISSION_LABEL,
    SUBMITTER_LABEL,
)
from zerolab.plan.spaces import user_in

RAYJOBS = "ray.io/v1/rayjobs"
PLAIN_JOBS = "batch/v1/jobs"

_MAX_NAME = 47
_ENDED = ("Complete", "Failed", "ValidationFailed")


def job_name(run: str, submission: str) -> str:
    return f"{run[: _MAX_NAME - len(submission) - 1].rstrip('-')}-{submission}"


def is_plain(job: Object) -> bool:
    return "template" in job.get("spec", {})


def collection_of(job: Object) -> str:
    return path_of(PLAIN_JOBS if is_plain(job) else RAYJOBS, job["metadata"]["namespace"])


def job_path(job: Object) -> str:
    return f"{collection_of(job)}/{job['metadata']['name']}"


def _is_part_of_another(job: Object) -> bool:
    """As is the Job that submits a RayJob's entrypoint, which has the RayJob's name."""
    return is_plain(job) and "ownerReferences" in job["metadata"]


def list_jobs(kube: Kube, selector: str = "") -> list[Object]:
    selector = ",".join(filter(None, [selector, f"!{SUBMITTER_LABEL}"]))
    listed = (in_reach(kube, kind, selector) for kind in (RAYJOBS, PLAIN_JOBS))
    return [job for jobs in listed for job in jobs if not _is_part_of_another(job)]


def active_jobs(kube: Kube, selector: str = "") -> list[Object]:
    """Those that run or wait."""
    selector = ",".join(filter(None, [selector, f"!{ENDED_LABEL}"]))
    return list(filter(is_active, list_jobs(kube, selector)))


def find_job(kube: Kube, ref: Ref) -> Object | None:
    name = job_name(ref.run, ref.id)
    found = (kube.find(path_of(kind, ref.namespace, name)) for kind in (RAYJOBS, PLAIN_JOBS))
    return next((job for job in found if job and not _is_part_of_another(job)), None)


def delete_job(kube: Kube, job: Object, **query: str) -> None:
    kube.find(job_path(job), "DELETE", propagationPolicy="Background", **query)


def ref_of(job: Object, viewer: str = ADMINISTRATOR) -> Ref | None:
    """None for a job made by hand."""
    labels = job["metadata"].get("labels", {})
    run, submission = labels.get(RUN_LABEL), labels.get(SUBMISSION_LABEL)
    if not (run and submission and (user := user_in(job["metadata"]["namespace"]))):
        return None
    return Ref(run, submission, runs_of(user, viewer), user)


def _ending(job: Object) -> Object:
    """Of a plain Job: the condition that says how it ended, or nothing."""
    if why := job["metadata"].get("annotations", {}).get(NEVER_ANNOTATION):
        return {"message": why, "lastTransitionTime": job["metadata"]["creationTimestamp"]}
    endings = (condition(job, kind) for kind in ("Complete", "FailureTarget", "Failed"))
    return next((each for each in endings if each.get("status") == "True"), {})


def is_active(job: Object) -> bool:
    if is_plain(job):
        return not _ending(job)
    return job.get("status", {}).get("jobDeploymentStatus") not in _ENDED


def is_waiting(job: Object) -> bool:
    return is_active(job) and bool(job.get("spec", {}).get("suspend"))


def has_succeeded(job: Object) -> bool:
    if is_plain(job):
        return _ending(job).get("type") == "Complete"
    return bool(job.get("status", {}).get("jobStatus") == "SUCCEEDED")


def ended_at(job: Object) -> str | None:
    status = job.get("status", {})
    return _ending(job).get("lastTransitionTime") if is_plain(job) else status.get("endTime")


def seconds_allowed(job: Object) -> float:
    """What is left of its time limit."""
    limit_s, start = job["spec"].get("activeDeadlineSeconds"), job["status"].get("startTime")
    if not (limit_s and start):
        return math.inf
    return max(0.0, float(datetime.fromisoformat(start).timestamp() + limit_s - time.time()))


def failure_of(job: Object) -> tuple[str, str]:
    """Kubernetes' or KubeRay's reason, and its message."""
    ending = _ending(job) if is_plain(job) else job["status"]
    return ending.get("reason", ""), ending.get("message", "")


def containers(job: Object) -> Iterator[tuple[int, Object]]:
    """Each after the number of pods that have it. A RayJob's submitter is left out."""
    spec, cluster = job["spec"], job["spec"].get("rayClusterSpec", {})
    groups = [cluster.get("headGroupSpec"), *cluster.get("workerGroupSpecs", [])]
    if is_plain(job):
        groups = [{"replicas": spec.get("parallelism", 1), "template": spec["template"]}]
    for group in filter(None, groups):
        for container in group["template"].get("spec", {}).get("containers", []):
            yield group.get("replicas", 1) * group.get("numOfHosts", 1), container

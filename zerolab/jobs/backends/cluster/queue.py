"""Who runs what, who waits and why: jobs beside Kueue's records of them."""

import json
import math
from dataclasses import dataclass, field

from kubernetes.utils import parse_quantity

from zerolab.errors import ZerolabError
from zerolab.jobs.backends.cluster.connect import in_reach, whoami
from zerolab.jobs.backends.cluster.job_objects import active_jobs, containers, is_waiting
from zerolab.jobs.submissions import timestamp
from zerolab.kube import Kube, Object, condition, path_of
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.plan import published
from zerolab.plan.cluster.queue import (
    PODS_READY_MINUTES,
    PRIORITY_LABEL,
)
from zerolab.plan.cluster.resources import GPU, Resources
from zerolab.plan.published import NAMESPACE
from zerolab.plan.spaces import user_in

WORKLOADS = "kueue.x-k8s.io/v1beta2/workloads"
_JOB_UID = "kueue.x-k8s.io/job-uid"


@dataclass(frozen=True)
class Entry:
    job: str
    user: str | None
    run: str | None
    """Like `submission`, None for a job made by hand."""
    submission: str | None
    status: str
    """`admitted`, `queued` or `preempted`."""
    priority: str
    gpus: int
    created: str
    position: int | None
    """Among those that wait, from 1. None once it has left the queue."""
    why: str
    estimated_start: str | None


def _labels(item: Object) -> dict[str, str]:
    return dict(item["metadata"].get("labels", {}))


def is_held(job: Object) -> bool:
    return published.HELD_ANNOTATION in job["metadata"].get("annotations", {})


def workload_path(kube: Kube, job: Object) -> str | None:
    """None for a job outside the queue."""
    workloads = path_of(WORKLOADS, job["metadata"]["namespace"])
    found = kube.items(workloads, f"{_JOB_UID}={job['metadata']['uid']}")
    return f"{workloads}/{found[0]['metadata']['name']}" if found else None


def _gpus(job: Object) -> int:
    return sum(
        count * int(parse_quantity(container.get("resources", {}).get("limits", {}).get(GPU, 0)))
        for count, container in containers(job)
    )


@dataclass(frozen=True)
class _Listed:
    job: Object
    gpus: int
    workload: Object
    """Empty for a job that Kueue has not taken up."""
    place: Object = field(default_factory=dict)
    """In the keeper's order. Empty until it has seen the job."""


@dataclass(frozen=True)
class Load:
    """What the lab is doing."""

    queue: list[Entry]
    """Those that have left it first, then those that wait, in their order."""
    quota: dict[str, dict[str, str]]
    """`used` and `hard`, by the quota's keys."""
    nodes: list[Object]
    """With their cards, as the keeper describes them."""


def _key(job: Object) -> tuple[str, str]:
    return job["metadata"]["namespace"], job["metadata"]["name"]


def _kept(kube: Kube) -> dict[str, str]:
    return dict(
        (kube.find(path_of("configmaps", NAMESPACE, published.QUEUE_MAP)) or {}).get("data", {})
    )


def _listed(kube: Kube, kept: dict[str, str]) -> list[_Listed]:
    """A member reads their own jobs, and the keeper's list of the others'."""
    known = [_Listed(**entry) for entry in json.loads(kept.get(published.QUEUE_FILE, "[]"))]
    places = {_key(each.job): each.place for each in known}
    jobs = [job for job in active_jobs(kube) if "deletionTimestamp" not in job["metadata"]]
    workloads = in_reach(kube, WORKLOADS, f"!{published.ENDED_LABEL}") if jobs else ()
    by_job = {_labels(workload).get(_JOB_UID): workload for workload in workloads}
    found = [
        _Listed(job, _gpus(job), by_job.get(job["metadata"]["uid"], {}), places.get(_key(job), {}))
        for job in jobs
    ]
    if (user := whoami(kube)) == ADMINISTRATOR:
        return found
    return found + [each for each in known if user_in(each.job["metadata"]["namespace"]) != user]


def require_keeper(kube: Kube, what: str) -> None:
    if not kube.find(path_of("configmaps", NAMESPACE, published.QUEUE_MAP)):
        raise ZerolabError(
            f"{what} need the queue, which this lab does not have",
            "its administrator removes `queue: false`, and runs `pulumi up`",
        )


def read_queue(kube: Kube) -> list[Entry]:
    return _entries(_listed(kube, _kept(kube)))


def read_load(kube: Kube) -> Load:
    listed = _listed(kube, kept := _kept(kube))
    nodes = json.loads(kept.get(published.NODES_FILE, "[]"))
    return Load(_entries(listed), _quota(kube, listed), nodes)


def _entries(listed: list[_Listed]) -> list[Entry]:
    def order(each: _Listed) -> tuple[float, str]:
        position = (each.place.get("position") or math.inf) if is_waiting(each.job) else 0
        return position, each.job["metadata"]["creationTimestamp"]

    entries, waiting = [], 0
    for each in sorted(listed, key=order):
        labels, metadata, waits = _labels(each.job), each.job["metadata"], is_waiting(each.job)
        waiting += waits
        starts = each.place.get("starts") if waits else None
        entry = Entry(
            job=metadata["name"],
            user=user_in(metadata["namespace"]),
            run=labels.get(published.RUN_LABEL),
            submission=labels.get(published.SUBMISSION_LABEL),
            status=("preempted" if _is_preempted(each.workload) else "queued")
            if waits
            else "admitted",
            priority=labels.get(PRIORITY_LABEL, "normal"),
            gpus=each.gpus,
            created=metadata["creationTimestamp"],
            position=waiting if waits else None,
            why=_why(each) if waits else "",
            estimated_start=timestamp(starts) if starts else None,
        )
        entries.append(entry)
    return entries


def _is_preempted(workload: Object) -> bool:
    evicted = condition(workload, "Evicted")
    return evicted.get("status") == "True" and evicted.get("reason") == "Preempted"


def _why(each: _Listed) -> str:
    if is_held(each.job):
        return "it needs a node that is in maintenance"
    if not each.workload:
        return "Kueue has not taken it up; if that lasts, run `zerolab verify`"
    if not each.workload["spec"].get("active", True):
        return "it is paused: its Workload's spec.active is false"
    if each.workload.get("status", {}).get("requeueState", {}).get("requeueAt"):
        return f"its pods did not all start in {PODS_READY_MINUTES} minutes, so it will try again"
    reserved = condition(each.workload, "QuotaReserved")
    kueues = "" if reserved.get("status") == "True" else reserved.get("message", "")
    kueues = "another job needed its room" if _is_preempted(each.workload) else kueues
    return str(each.place.get("why") or kueues or "it is next")


def _quota(kube: Kube, listed: list[_Listed]) -> dict[str, dict[str, str]]:
    """Kubernetes itself counts only `ai-training`."""
    status = (kube.find(path_of("resourcequotas", NAMESPACE, published.QUOTA)) or {}).get("status")
    used, hard = ((status or {}).get(key, {}) for key in ("used", "hard"))
    total = _amounts({key.removeprefix("requests."): amount for key, amount in used.items()})
    for each in listed:
        if each.job["metadata"]["namespace"] != NAMESPACE:
            admission = each.workload.get("status", {}).get("admission", {})
            for pods in admission.get("podSetAssignments", []):
                total += _amounts(pods.get("resourceUsage", {}))
    return {"used": total.as_quota() if used else {}, "hard": hard}


def _amounts(quantities: Object) -> Resources:
    cpu, memory, gpus, pods = (
        parse_quantity(quantities.get(key, 0)) for key in ("cpu", "memory", GPU, "pods")
    )
    return Resources(int(cpu * 1000), int(memory), int(gpus), int(pods))

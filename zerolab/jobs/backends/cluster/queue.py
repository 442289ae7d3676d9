"""Who runs what, who waits and why: jobs beside Kueue's records of them."""

import json
import re
from collections import Counter
from dataclasses import dataclass

from kubernetes.utils import parse_quantity

from zerolab.jobs.backends.cluster.connect import in_reach, whoami
from zerolab.jobs.backends.cluster.job_objects import containers, is_active, is_waiting, list_jobs
from zerolab.kube import Kube, Object, condition, path_of
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.plan import published
from zerolab.plan.cluster.queue import (
    DEFAULT_QUEUE,
    PODS_READY_MINUTES,
    PRIORITY_LABEL,
    QUEUE_LABEL,
)
from zerolab.plan.cluster.resources import GPU, Resources
from zerolab.plan.published import NAMESPACE
from zerolab.plan.spaces import user_in

WORKLOADS = "kueue.x-k8s.io/v1beta2/workloads"
_JOB_UID = "kueue.x-k8s.io/job-uid"
_NOUNS = {GPU: "GPUs", "cpu": "CPU", "memory": "memory", "pods": "pods"}


@dataclass(frozen=True)
class Entry:
    job: str
    user: str | None
    run: str | None
    """Like `submission`, None for a job made by hand."""
    submission: str | None
    priority: str
    gpus: int
    created: str
    position: int | None
    """Among those that wait, from 1. None once it has left the queue."""
    why: str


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


def _listed(kube: Kube) -> list[_Listed]:
    """A member reads their own jobs, and the keeper's list of the others'."""
    jobs = [j for j in list_jobs(kube) if is_active(j) and "deletionTimestamp" not in j["metadata"]]
    by_job = {_labels(w).get(_JOB_UID): w for w in (in_reach(kube, WORKLOADS) if jobs else ())}
    found = [_Listed(job, _gpus(job), by_job.get(job["metadata"]["uid"], {})) for job in jobs]
    if (user := whoami(kube)) == ADMINISTRATOR:
        return found
    kept = (kube.find(path_of("configmaps", NAMESPACE, published.QUEUE_MAP)) or {}).get("data", {})
    others = (_Listed(**entry) for entry in json.loads(kept.get(published.QUEUE_FILE, "[]")))
    return found + [each for each in others if user_in(each.job["metadata"]["namespace"]) != user]


def read_queue(kube: Kube) -> list[Entry]:
    """Those that have left it first, then those that wait, in Kueue's order."""

    def order(each: _Listed) -> tuple[bool, int, str]:
        priority = each.workload.get("spec", {}).get("priority", 0) if is_waiting(each.job) else 0
        return is_waiting(each.job), -priority, each.job["metadata"]["creationTimestamp"]

    entries = []
    ahead: Counter[str] = Counter()
    for each in sorted(_listed(kube), key=order):
        job, labels, metadata = each.job, _labels(each.job), each.job["metadata"]
        queue, position, why = labels.get(QUEUE_LABEL, ""), None, ""
        if is_waiting(job):
            why = _why(each.workload, queue, ahead[queue])
            why = "it needs a node that is in maintenance" if is_held(job) else why
            ahead[queue] += 1
            position = ahead.total()
        entry = Entry(
            job=metadata["name"],
            user=user_in(metadata["namespace"]),
            run=labels.get(published.RUN_LABEL),
            submission=labels.get(published.SUBMISSION_LABEL),
            priority=labels.get(PRIORITY_LABEL, "normal"),
            gpus=each.gpus,
            created=metadata["creationTimestamp"],
            position=position,
            why=why,
        )
        entries.append(entry)
    return entries


def _why(workload: Object, queue: str, ahead: int) -> str:
    if not workload:
        return "Kueue has not taken it up; if that lasts, run `zerolab verify`"
    if not workload["spec"].get("active", True):
        return "it is paused: its Workload's spec.active is false"
    if workload.get("status", {}).get("requeueState", {}).get("requeueAt"):
        return f"its pods did not all start in {PODS_READY_MINUTES} minutes, so it will try again"
    if ahead:
        return f"{ahead} job{'s are' if ahead > 1 else ' is'} ahead of it"
    reserved = condition(workload, "QuotaReserved")
    message = "" if reserved.get("status") == "True" else str(reserved.get("message", ""))
    short = re.findall(r"insufficient unused quota for (\S+) in", message)
    if not short:
        return message or "it is next"
    nouns = [noun for key, noun in _NOUNS.items() if key in short]
    limited = ", or its member's GPU limit is reached" * (GPU in short and queue != DEFAULT_QUEUE)
    return f"other jobs hold the {' and '.join(nouns[:2])} that it needs{limited}"


def read_quota(kube: Kube) -> dict[str, dict[str, str]]:
    """`used` and `hard`, by the quota's keys. Kubernetes itself counts only `ai-training`."""
    status = (kube.find(path_of("resourcequotas", NAMESPACE, published.QUOTA)) or {}).get("status")
    used, hard = ((status or {}).get(key, {}) for key in ("used", "hard"))
    total = _amounts({key.removeprefix("requests."): amount for key, amount in used.items()})
    for each in _listed(kube):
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

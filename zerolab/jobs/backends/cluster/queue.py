"""Who runs what, who waits and why: jobs beside Kueue's records of them."""

import re
from collections import Counter
from dataclasses import dataclass

from kubernetes.utils import parse_quantity

from zerolab.jobs.backends.cluster.job_objects import containers, is_active, is_waiting, list_jobs
from zerolab.kube import Kube, Object, condition, path_of
from zerolab.plan import published
from zerolab.plan.cluster.queue import (
    DEFAULT_QUEUE,
    PODS_READY_MINUTES,
    PRIORITY_LABEL,
    QUEUE_LABEL,
)
from zerolab.plan.cluster.resources import GPU
from zerolab.plan.published import NAMESPACE

WORKLOADS = "kueue.x-k8s.io/v1beta2/workloads"
_JOB_UID = "kueue.x-k8s.io/job-uid"
_NOUNS = {GPU: "GPUs", "cpu": "CPU", "memory": "memory", "pods": "pods"}


@dataclass(frozen=True)
class Entry:
    job: str
    user: str | None
    """Like `run` and `submission`, None for a job made by hand."""
    run: str | None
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
    found = kube.items(path_of(WORKLOADS, NAMESPACE), f"{_JOB_UID}={job['metadata']['uid']}")
    return path_of(WORKLOADS, NAMESPACE, found[0]["metadata"]["name"]) if found else None


def _gpus(job: Object) -> int:
    return sum(
        count * int(parse_quantity(container.get("resources", {}).get("limits", {}).get(GPU, 0)))
        for count, container in containers(job)
    )


def read_queue(kube: Kube) -> list[Entry]:
    """Those that have left it first, then those that wait, in Kueue's order."""
    jobs = [
        job
        for job in list_jobs(kube)
        if is_active(job) and "deletionTimestamp" not in job["metadata"]
    ]
    workloads = kube.items(path_of(WORKLOADS, NAMESPACE)) if any(map(is_waiting, jobs)) else []
    by_job = {_labels(workload).get(_JOB_UID): workload for workload in workloads}

    def order(job: Object) -> tuple[bool, int, str]:
        workload = by_job.get(job["metadata"]["uid"], {})
        priority = workload.get("spec", {}).get("priority", 0) if is_waiting(job) else 0
        return is_waiting(job), -priority, job["metadata"]["creationTimestamp"]

    entries = []
    ahead: Counter[str] = Counter()
    for job in sorted(jobs, key=order):
        labels, metadata = _labels(job), job["metadata"]
        queue, position, why = labels.get(QUEUE_LABEL, ""), None, ""
        if is_waiting(job):
            why = _why(by_job.get(metadata["uid"]), queue, ahead[queue])
            why = "it needs a node that is in maintenance" if is_held(job) else why
            ahead[queue] += 1
            position = ahead.total()
        entry = Entry(
            job=metadata["name"],
            user=labels.get(published.USER_LABEL),
            run=labels.get(published.RUN_LABEL),
            submission=labels.get(published.SUBMISSION_LABEL),
            priority=labels.get(PRIORITY_LABEL, "normal"),
            gpus=_gpus(job),
            created=metadata["creationTimestamp"],
            position=position,
            why=why,
        )
        entries.append(entry)
    return entries


def _why(workload: Object | None, queue: str, ahead: int) -> str:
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
    """`used` and `hard`, by the quota's keys."""
    status = (kube.find(path_of("resourcequotas", NAMESPACE, published.QUOTA)) or {}).get("status")
    return {key: (status or {}).get(key, {}) for key in ("used", "hard")}

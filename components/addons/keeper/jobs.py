"""Reads a job and its Workload: for the order, and for what members may know of it."""

import json
import math
import os
from dataclasses import asdict
from pathlib import Path

from .api import GPU, Object, amount, condition, labels_of, only, requests_of, seconds
from .dead_ends import is_hopeless
from .order import LOW, Amounts, Job, Place

_CLASSES = {"low": LOW, "normal": 0, "high": 100}
_LOW_QUEUE = "low"
_METRICS_BYTES = 2**13
_FRESH_S = 900


def without_bulk(item: Object) -> Object:
    """Most of a job is the volumes and variables of its pods."""

    def lean(value: object) -> object:
        if isinstance(value, dict):
            bulk = ("managedFields", "volumes", "volumeMounts", "env", "command", "args")
            return {key: lean(inner) for key, inner in value.items() if key not in bulk}
        return list(map(lean, value)) if isinstance(value, list) else value

    return {key: lean(value) for key, value in item.items()}


def quota_of(holder: Object, key: str) -> dict[str, float]:
    """Of a Cohort or a ClusterQueue."""
    flavors = (f for group in holder["spec"].get("resourceGroups", []) for f in group["flavors"])
    return {r["name"]: amount(r[key]) for f in flavors for r in f["resources"] if key in r}


def needs_of(workload: Object) -> Amounts:
    total: dict[str, float] = {}
    for pods in workload["spec"]["podSets"]:
        for key, each in requests_of(pods["template"]["spec"]).items():
            total[key] = total.get(key, 0) + each * pods["count"]
    return total


def is_admitted(workload: Object) -> bool:
    return bool(condition(workload, "QuotaReserved").get("status") == "True")


def is_preempted(workload: Object) -> bool:
    evicted = condition(workload, "Evicted")
    return evicted.get("status") == "True" and evicted.get("reason") == "Preempted"


def competes(workload: Object) -> bool:
    """False for one that Kueue will not consider now, and that so is in nobody's way."""
    pauses = workload.get("status", {}).get("requeueState", {}).get("requeueAt")
    is_open = workload["spec"].get("active", True) and not (pauses or is_hopeless(workload))
    return is_admitted(workload) or is_open


def in_order(
    workload: Object, job: Object, user: str, gpu_limit: float, folder: Path | None, now: float
) -> Job:
    """`folder` is that of its submission."""
    limit_s, ends = job["spec"].get("activeDeadlineSeconds", math.inf), None
    if is_admitted(workload):
        began = seconds(condition(workload, "QuotaReserved")["lastTransitionTime"])
        ends = min(began + limit_s, end_by_pace(folder, began, now) if folder else math.inf)
    return Job(
        key=workload["metadata"]["uid"],
        user=user,
        base=_CLASSES.get(labels_of(job).get("kueue.x-k8s.io/priority-class", ""), 0),
        preemptible=workload["spec"].get("queueName") == _LOW_QUEUE,
        needs=needs_of(workload),
        created=seconds(job["metadata"]["creationTimestamp"]),
        limit_s=limit_s,
        gpu_limit=gpu_limit,
        ends=ends,
    )


def end_by_pace(folder: Path, began: float, now: float) -> float:
    """From a run's last steps. Its owner can put anything in that file's place."""
    try:
        with open(os.open(folder / "metrics.jsonl", os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _METRICS_BYTES))
            steps = list(map(json.loads, file.read(_METRICS_BYTES).split(b"\n")[1:-1]))
        first, last = steps[0], steps[-1]
        pace = (last["time"] - first["time"]) / (last["step"] - first["step"])
        end = float(last["time"] + pace * (last["total_steps"] - last["step"]))
        is_current = first["time"] >= began and last["time"] + 3 * pace > now - _FRESH_S
    except (OSError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        return math.inf
    return end if is_current and 0 < end < 2**33 else math.inf


def for_members(workload: Object, job: Object, place: Place | None) -> Object:
    """Names, amounts and states. A pod's command or variables may be private."""
    metadata, status = job["metadata"], workload.get("status", {})
    ours = {
        key: value
        for key, value in labels_of(job).items()
        if key.startswith(("zerolab.io/", "kueue.x-k8s.io/"))
    }
    held = dict.fromkeys(only(metadata.get("annotations", {}), "zerolab.io/held"), "true")
    told = filter(None, (condition(workload, kind) for kind in ("QuotaReserved", "Evicted")))
    taken = status.get("admission", {}).get("podSetAssignments", [])
    # To the minute, or the list would be written anew for every step of a run.
    starts = place and place.starts and round(place.starts / 60) * 60
    return {
        "job": {
            "metadata": only(metadata, "name", "namespace", "creationTimestamp")
            | {"labels": dict(sorted(ours.items())[-8:]), "annotations": held},
            "spec": only(job["spec"], "suspend"),
        },
        "gpus": round(needs_of(workload)[GPU]),
        "workload": {
            "spec": only(workload["spec"], "priority", "active"),
            "status": only(status, "requeueState")
            | {
                "conditions": [
                    {**only(c, "type", "status", "reason"), "message": c["message"][:300]}
                    for c in told
                ],
                "admission": {"podSetAssignments": [only(each, "resourceUsage") for each in taken]},
            },
        },
        "place": {**asdict(place), "starts": starts} if place else {},
    }

"""What Kubernetes says of a submission's pods, in a line with its remedy."""

import re

from zerolab.jobs.backends.cluster.rayjob import START_DEADLINE_S
from zerolab.kube import Kube, Object, condition, container_statuses, path_of, why_waiting
from zerolab.lab.units import format_duration
from zerolab.plan.published import NAMESPACE

_CRASHES = 3
_REMEDIES = {
    r"nodes are available": "see `zerolab verify` for the nodes, and `zerolab status` for runs",
    r"(?i)pull": "check `image`, and that the nodes reach its registry (network.proxy)",
}
_OUT_OF_MEMORY = "ran out of host memory (OOMKilled, exit -9); raise memory_per_worker"


def _with_remedy(reason: str) -> str:
    remedy = next((text for sign, text in _REMEDIES.items() if re.search(sign, reason)), "")
    return f"{reason.rstrip('. ')}; {remedy}" if remedy else reason


def trouble(pods: list[Object]) -> str:
    """Empty if all is well."""
    for pod in pods:
        for container in container_statuses(pod):
            ended = container["state"].get("terminated") or container["lastState"].get("terminated")
            if ended and ended.get("reason") == "OOMKilled" and not container.get("ready"):
                return f"the pod {pod['metadata']['name']} {_OUT_OF_MEMORY}"
    return _with_remedy(next(filter(None, map(why_waiting, pods)), ""))


def why_failed(kube: Kube, job: Object) -> str:
    """For a RayJob that left no result. Its pods are gone, but their events last an hour."""
    status = job["status"]
    if status.get("reason") == "DeadlineExceeded":
        limit = format_duration(job["spec"]["activeDeadlineSeconds"])
        return f"it reached its time limit of {limit}; --resume goes on from its last checkpoint"
    if status.get("reason") != "PreRunningDeadlineExceeded":
        return str(status.get("message") or status.get("reason"))
    warnings = [
        event["message"]
        for event in kube.items(path_of("events", NAMESPACE))
        if event["type"] == "Warning"
        and event["involvedObject"]["name"].startswith(job["metadata"]["name"])
    ]
    told = (_with_remedy(text) for text in reversed(warnings) if _with_remedy(text) != text)
    reason = next(told, "run `zerolab verify`")
    return f"its pods did not start within {START_DEADLINE_S // 60} minutes: {reason}"


def crash_loop(kube: Kube, pods: list[Object]) -> str:
    """Which container keeps ending as it starts, with its last words. Empty if none does."""
    for pod in pods:
        for container in container_statuses(pod):
            if container["restartCount"] >= _CRASHES and "waiting" in container["state"]:
                name = pod["metadata"]["name"]
                last = container["lastState"].get("terminated", {})
                log = kube.log(NAMESPACE, name, container["name"], previous=True)
                how = f"{last.get('reason')}, exit code {last.get('exitCode')}"
                return f"the pod {name} keeps crashing as it starts ({how}):\n{log}"
    return ""


def waiting_for(pods: list[Object], status: Object) -> str:
    if status.get("jobStatus") == "RUNNING":
        return "loading the data and the model"
    if refused := condition({"status": status.get("rayClusterStatus", {})}, "ReplicaFailure"):
        return f"waiting for pods, perhaps for the last job's to go: {refused['message']}"
    if reason := trouble(pods):
        return reason
    return "submitting" if status.get("jobDeploymentStatus") == "Running" else "starting Ray's pods"

"""What Kubernetes says of a submission's pods, in a line with its remedy."""

import re
from datetime import datetime

from zerolab.jobs.backends.cluster.job_objects import containers, failure_of, is_plain
from zerolab.jobs.backends.cluster.rayjob import START_DEADLINE_S
from zerolab.jobs.submissions import Ref
from zerolab.kube import Kube, Object, condition, container_statuses, is_ready, path_of, why_waiting
from zerolab.lab.units import format_duration
from zerolab.plan.published import SUBMISSION_LABEL

_CRASHES = 3
# By so much the clocks of two nodes may differ.
_CLOCKS_S = 2
_REMEDIES = {
    r"nodes are available": "see `zerolab verify` for the nodes, and `zerolab status` for runs",
    r"(?i)pull": "check `image` or `vllm_image`, and the way to its registry (network.proxy)",
}
_OUT_OF_MEMORY = "ran out of host memory (OOMKilled, exit -9); raise memory_per_worker"


def pods_of(kube: Kube, ref: Ref) -> list[Object]:
    return kube.items(path_of("pods", ref.namespace), f"{SUBMISSION_LABEL}={ref.id}")


def current_pods(kube: Kube, ref: Ref, job: Object) -> list[Object]:
    """Without a RayJob's submitter, and the pods that a plain Job has replaced."""
    pods = sorted(pods_of(kube, ref), key=lambda pod: pod["metadata"]["creationTimestamp"])
    if is_plain(job):
        return pods[-1:]
    return [pod for pod in pods if "ray.io/cluster" in pod["metadata"]["labels"]]


def have_run_since(pods: list[Object], job: Object, since: float, with_workers: bool) -> bool:
    """Whether the job's pods are there, and none has started anew after that time."""
    if not with_workers:
        pods = [
            pod for pod in pods if pod["metadata"]["labels"].get("ray.io/node-type") != "worker"
        ]
    expected = sum(count for count, _ in containers(job)) if with_workers else 1
    starts = [
        container["state"].get("running", {}).get("startedAt")
        for pod in filter(is_ready, pods)
        for container in pod["status"]["containerStatuses"]
    ]
    return len(starts) == expected and all(
        at and datetime.fromisoformat(at).timestamp() < since + _CLOCKS_S for at in starts
    )


def only_pod(kube: Kube, ref: Ref) -> str | None:
    """That of a plain Job, while it runs."""
    ready = (
        p for p in pods_of(kube, ref) if is_ready(p) and "deletionTimestamp" not in p["metadata"]
    )
    return next((pod["metadata"]["name"] for pod in ready), None)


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
    """For a job that left no result. Its pods may be gone, but their events last an hour."""
    reason, message = failure_of(job)
    if reason == "DeadlineExceeded":
        limit = format_duration(job["spec"]["activeDeadlineSeconds"])
        resumes = "" if is_plain(job) else "; --resume goes on from its last checkpoint"
        return f"it reached its time limit of {limit}{resumes}"
    if is_plain(job):
        own = f"batch.kubernetes.io/job-name={job['metadata']['name']}"
        pods = kube.items(path_of("pods", job["metadata"]["namespace"]), own)
        ends = (c["state"].get("terminated", {}) for pod in pods for c in container_statuses(pod))
        return trouble(pods) or next(filter(None, (end.get("message") for end in ends)), message)
    if reason != "PreRunningDeadlineExceeded":
        return message or reason
    warnings = [
        event["message"]
        for event in kube.items(path_of("events", job["metadata"]["namespace"]))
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
                log = kube.log(pod["metadata"]["namespace"], name, container["name"], previous=True)
                how = f"{last.get('reason')}, exit code {last.get('exitCode')}"
                return f"the pod {name} keeps crashing as it starts ({how}):\n{log}"
    return ""


def waiting_for(pods: list[Object], job: Object) -> str:
    if is_plain(job):
        return trouble(pods) or "starting its pod"
    status = job.get("status", {})
    if refused := condition({"status": status.get("rayClusterStatus", {})}, "ReplicaFailure"):
        return f"waiting for pods, perhaps for the last job's to go: {refused['message']}"
    if reason := trouble(pods):
        return reason
    is_whole = all(map(is_ready, pods)) and status.get("jobDeploymentStatus") == "Running"
    return "starting its program" if pods and is_whole else "starting Ray's pods"

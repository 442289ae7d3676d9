"""The queue: what it gives out, in which order, and for how long."""

from zerolab.errors import ZerolabError
from zerolab.lab.problems import RunPath
from zerolab.lab.run_schema import Run
from zerolab.lab.schema import ADMINISTRATOR, Lab
from zerolab.lab.units import format_duration
from zerolab.plan.cluster.resources import FILES, Resources
from zerolab.plan.findings import Findings
from zerolab.training.contract.jobs import Priority

COHORT = "zerolab"
DEFAULT_QUEUE = "default"
"""Kueue puts a RayJob that names no queue in the one of this name."""
LOW_QUEUE = "low"
"""Its jobs count against no member's GPU limit, and only they are preempted."""
PRIORITIES: dict[Priority, int] = {"low": -100, "normal": 0, "high": 100}
PODS_READY_MINUTES = 10
"""A job whose pods are not all running by then gives them up, and waits again."""
_PODS_OF_A_NODE = 90
"""Of kubelet's 110. The rest are for Kubernetes and the add-ons."""

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
PRIORITY_LABEL = "kueue.x-k8s.io/priority-class"


def queue_size(quota: Resources) -> Resources:
    return quota - FILES


def queue_of(lab: Lab, user: str, priority: Priority = "normal") -> str:
    """Kueue limits queues and not people, so a member with a GPU limit has one to themselves."""
    if priority == "low":
        return LOW_QUEUE
    return f"member-{user}" if lab.gpu_limit(user) else DEFAULT_QUEUE


def check_queue(lab: Lab, quota: Resources | None, findings: Findings) -> None:
    if lab.users and not lab.queue:
        findings.problem("users", "members need the queue", "remove `queue: false`")
    if ADMINISTRATOR in lab.users:
        message = "is the name under which the lab's own runs are listed"
        findings.problem(f"users.{ADMINISTRATOR}", message, "use another")
    limits = {f"users.{name}.gpus": user.gpus for name, user in lab.users.items()}
    limits["queue.gpus_per_member"] = lab.queue.gpus_per_member if lab.queue else None
    for path, limit in limits.items():
        if quota and limit and limit > quota.gpus:
            fix = f"use at most {quota.gpus}" if quota.gpus else "remove it"
            findings.problem(path, f"{limit} is more than the quota's {quota.gpus} GPUs", fix)


def check_member_count(lab: Lab, nodes: int, quota: Resources | None, findings: Findings) -> None:
    """`nodes` is how many train. Each member has a standing pod on one of them."""
    most = max(0, nodes * _PODS_OF_A_NODE - (quota.pods if quota else 0))
    if nodes and len(lab.users) > most:
        findings.problem(
            "users",
            f"each of the {len(lab.users)} members needs a pod, "
            f"and the nodes have room for {most} beside the quota's",
            f"add a node, which holds {_PODS_OF_A_NODE} more, or lower quota.pods",
        )


def time_limit_s(path: RunPath, run: Run, lab: Lab, findings: Findings) -> int | None:
    most = lab.queue.time_limit_s if lab.queue else None
    if run.time_limit_s and most and run.time_limit_s > most:
        asked, allowed = format_duration(run.time_limit_s), format_duration(most)
        findings.problem(
            path.key("time_limit"),
            f"{asked} is more than the lab's {allowed}",
            f"use at most {allowed}; --resume goes on from a run's last checkpoint",
        )
    return run.time_limit_s or most


def require_priority(lab: Lab, user: str, priority: Priority) -> None:
    if priority == "high" and user in lab.users and not lab.users[user].high_priority:
        raise ZerolabError(
            "priority: high is not among your rights",
            f"use normal, or have the administrator set users.{user}.high_priority: true",
        )

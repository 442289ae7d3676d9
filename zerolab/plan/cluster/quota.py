"""The quota of `ai-training`: what the nodes leave for pods, unless the lab file says less."""

from zerolab.lab.schema import Quota
from zerolab.lab.units import format_cpu, format_size
from zerolab.plan.cluster.nodes import NodePlan
from zerolab.plan.cluster.resources import BESIDE_WORKERS, SMALLEST_RANK, Resources
from zerolab.plan.findings import Findings


def plan_quota(quota: Quota, nodes: dict[str, NodePlan], findings: Findings) -> Resources | None:
    """None for a cluster that exists already, when the lab file does not give its size."""
    room = sum((node.room for node in nodes.values()), Resources())
    gpus = room.gpus if quota.gpus is None else quota.gpus
    if not nodes and not (quota.cpu_millis and quota.memory_bytes):
        findings.blocker(
            "quota",
            "without nodes, the quota's cpu and memory cannot be derived",
            "add quota: {cpu: 16, memory: 64Gi, gpus: 4}, with your cluster's numbers",
        )
        return None
    hard = Resources(
        quota.cpu_millis or room.cpu_millis,
        quota.memory_bytes or room.memory_bytes,
        min(gpus, room.gpus) if nodes else gpus,
        quota.pods or max(10, 2 * max(gpus, len(nodes)) + 2),
    )
    least = BESIDE_WORKERS + SMALLEST_RANK
    for key, given, available, needed, show in (
        ("cpu", quota.cpu_millis, room.cpu_millis, least.cpu_millis, format_cpu),
        ("memory", quota.memory_bytes, room.memory_bytes, least.memory_bytes, format_size),
        ("gpus", quota.gpus, room.gpus, 0, str),
        ("pods", quota.pods, hard.pods, least.pods + 1, str),
    ):
        if given and nodes and given > available:
            message = (
                f"{show(given)} is more than the {show(available)} that the nodes leave for pods"
            )
            findings.problem(
                f"quota.{key}", message, f"use {show(available)}, or enlarge the nodes"
            )
        elif given and given < needed:
            message = f"{show(given)} holds no run: Ray and one worker take {show(needed)}"
            findings.problem(f"quota.{key}", message, f"use at least {show(needed)}")
    return hard

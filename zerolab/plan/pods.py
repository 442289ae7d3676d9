"""A run's Ray pods, fitted inside the nodes and the quota."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from zerolab.lab.schema import Quota, Run
from zerolab.lab.units import MIB, format_cpu, format_size
from zerolab.plan.findings import Findings
from zerolab.plan.nodes import NodePlan, size_for
from zerolab.plan.resources import (
    BESIDE_WORKERS,
    FILES,
    HEAD,
    PER_GPU,
    SMALLEST_RANK,
    SUBMITTER,
    Resources,
)
from zerolab.training.contract import Pods, WorkerGroup


@dataclass(frozen=True)
class _Measure:
    """CPU or memory, which are shared out in the same way."""

    key: str
    field: str
    noun: str
    unit: int
    step: int
    """Derived sizes are multiples of it."""
    show: Callable[[int], str]

    def of(self, amount: Resources) -> int:
        return int(getattr(amount, self.field))


_CPU = _Measure("cpu", "cpu_millis", "CPU", 1, 50, format_cpu)
_MEMORY = _Measure("memory", "memory_bytes", "of memory", MIB, 256 * MIB, format_size)


def worker_pod(pods: Pods, group: WorkerGroup, gpu: bool) -> Resources:
    rank = Resources(pods.rank_cpu_millis, pods.rank_memory_bytes, int(gpu))
    return rank * group.ranks_per_pod + Resources(pods=1)


def job_total(pods: Pods, gpu: bool) -> Resources:
    """What the quota counts for one submission."""
    workers = (worker_pod(pods, group, gpu) * group.pods for group in pods.groups)
    return sum(workers, HEAD + SUBMITTER)


def plan_pods(
    path: str,
    run: Run,
    workers: int,
    nodes: list[NodePlan],
    quota: Resources,
    asked: Quota,
    findings: Findings,
) -> Pods | None:
    """`nodes` are those that can take a worker, if known. `asked` is the lab file's `quota`."""
    groups = _groups(path, run, workers, nodes, quota.gpus > 0, findings)
    if groups is None:
        return None
    count = sum(group.pods for group in groups) + BESIDE_WORKERS.pods
    if count > quota.pods:
        message = f"takes {count} pods with Ray's own and the file pod; the quota has {quota.pods}"
        findings.problem(path, message, f"set quota.pods: {count}, or use fewer workers")
    cpu, memory = (
        _rank_share(path, measure, given, workers, nodes, quota, asked, findings)
        for measure, given in (
            (_CPU, run.cpu_per_worker_millis),
            (_MEMORY, run.memory_per_worker_bytes),
        )
    )
    return Pods(groups=groups, rank_cpu_millis=cpu, rank_memory_bytes=memory)


def _groups(
    path: str, run: Run, workers: int, nodes: list[NodePlan], gpu: bool, findings: Findings
) -> tuple[WorkerGroup, ...] | None:
    if run.gpus_per_pod and not gpu:
        findings.problem(f"{path}.gpus_per_pod", "the lab has no GPUs", "remove it")
        return None
    if run.gpus_per_pod or not (gpu and nodes):
        size = run.gpus_per_pod or 1
        places = sum(node.room.gpus // size for node in nodes) if gpu and nodes else workers
        if workers % size or workers // size > places:
            message = f"the nodes cannot hold {workers} workers as pods of {size} GPUs"
            findings.problem(f"{path}.gpus_per_pod", message, "use 1, or remove it")
            return None
        return (WorkerGroup(pods=workers // size, ranks_per_pod=size),)

    by_size = defaultdict(list)
    left = workers
    for node in sorted(nodes, key=lambda node: -node.room.gpus):
        if taken := min(left, node.room.gpus):
            by_size[taken].append(node.name)
            left -= taken
    # Unlike pods are pinned, or a small one could take the only node that fits a large one.
    pin = len(by_size) > 1
    return tuple(
        WorkerGroup(pods=len(names), ranks_per_pod=size, nodes=tuple(names) if pin else ())
        for size, names in by_size.items()
    )


def _rank_share(
    path: str,
    measure: _Measure,
    given: int | None,
    workers: int,
    nodes: list[NodePlan],
    quota: Resources,
    asked: Quota,
    findings: Findings,
) -> int:
    of, show = measure.of, measure.show

    beside, least = of(BESIDE_WORKERS), of(SMALLEST_RANK)
    needed = given or least
    most = (of(quota) - beside) // workers
    # A quota that is not set follows the nodes by itself.
    is_set = getattr(asked, measure.field) is not None
    raises = [f"quota.{measure.key}: {show(beside + needed * workers)}"] * (
        is_set and most < needed
    )
    for node in nodes:
        ranks = node.room.gpus if quota.gpus else math.ceil(workers / len(nodes))
        # The scheduler may put the head on any node, so each keeps room for it.
        share = (of(node.room) - beside) // ranks
        most = min(most, share)
        if share < needed:
            room = Resources(**{measure.field: beside + needed * ranks})
            cores, memory_bytes = size_for(node.role, room)
            size = f"cores: {cores}" if measure is _CPU else f"memory: {show(memory_bytes)}"
            raises.append(f"nodes.{node.name}.{size}")

    if given and given < least:
        message = f"{show(given)} is too little for a Ray worker"
        findings.problem(f"{path}.{measure.key}_per_worker", message, f"use at least {show(least)}")
    elif needed > most:
        lower = f"use {show(most // measure.unit * measure.unit)}, or " if most >= least else ""
        findings.problem(
            f"{path}.{measure.key}_per_worker" if given else path,
            f"a worker needs {show(needed)} {measure.noun}, and with {workers} of them beside "
            f"Ray's head there is room for {show(max(most, 0))}",
            f"{lower}set {' and '.join(raises)}",
        )
    if given:
        return given
    if quota.gpus:
        # A run on half of the GPUs takes half of the quota, head included, so that two fit.
        budget = (of(quota) - of(FILES)) * workers // quota.gpus
        most = min(most, (budget - of(HEAD + SUBMITTER)) // workers)
    if not nodes:
        most = min(most, of(PER_GPU))
    return max(least, most // measure.step * measure.step)

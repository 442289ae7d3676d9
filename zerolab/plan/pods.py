"""A run's Ray pods, fitted inside the nodes and the quota."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from zerolab.lab.schema import Run
from zerolab.lab.units import MIB, format_cpu, format_size
from zerolab.plan.findings import Findings
from zerolab.plan.nodes import NodePlan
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
    node_key: str
    of: Callable[[Resources], int]
    step: int
    show: Callable[[int], str]


_CPU = _Measure("cpu", "cores", lambda amount: amount.cpu_millis, 50, format_cpu)
_MEMORY = _Measure("memory", "memory", lambda amount: amount.memory_bytes, 256 * MIB, format_size)


def worker_pod(pods: Pods, group: WorkerGroup, gpu: bool) -> Resources:
    rank = Resources(pods.rank_cpu_millis, pods.rank_memory_bytes, int(gpu))
    return rank * group.ranks_per_pod + Resources(pods=1)


def job_total(pods: Pods, gpu: bool) -> Resources:
    """What the quota counts for one submission."""
    workers = (worker_pod(pods, group, gpu) * group.pods for group in pods.groups)
    return sum(workers, HEAD + SUBMITTER)


def plan_pods(
    path: str, run: Run, workers: int, nodes: list[NodePlan], quota: Resources, findings: Findings
) -> Pods | None:
    """`nodes` are those that can take a worker; none for a cluster whose nodes are unknown."""
    groups = _groups(path, run, workers, nodes, quota.gpus > 0, findings)
    if groups is None:
        return None
    count = sum(group.pods for group in groups) + BESIDE_WORKERS.pods
    if count > quota.pods:
        message = f"takes {count} pods with Ray's own and the file pod; the quota has {quota.pods}"
        findings.problem(path, message, f"set quota.pods: {count}, or use fewer workers")
    cpu, memory = (
        _rank_share(path, measure, given, workers, nodes, quota, findings)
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
    findings: Findings,
) -> int:
    of, show = measure.of, measure.show

    def limits() -> Iterator[tuple[int, int, str]]:
        """What a rank can have, among how many ranks that is shared, and the key that sets it."""
        yield (of(quota) - of(BESIDE_WORKERS)) // workers, workers, f"quota.{measure.key}"
        for node in nodes:
            ranks = node.room.gpus if quota.gpus else math.ceil(workers / len(nodes))
            # The scheduler may put the head on any node, so each keeps room for it.
            spare = of(node.room) - of(BESIDE_WORKERS)
            yield spare // ranks, ranks, f"nodes.{node.name}.{measure.node_key}"

    most = min(limit for limit, _, _ in limits())
    least = of(SMALLEST_RANK)
    if given and given < least:
        message = f"{show(given)} is too little for a Ray worker"
        findings.problem(f"{path}.{measure.key}_per_worker", message, f"use at least {show(least)}")
    elif (needed := given or least) > most:
        short = [
            (key, (needed - limit) * ranks) for limit, ranks, key in limits() if limit < needed
        ]
        # The quota follows the nodes by itself, unless it was set.
        raises = " and ".join(f"{key} by {show(extra)}" for key, extra in short[::-1][:4])
        other = f"use {show(most // measure.step * measure.step)}" if most >= least else ""
        findings.problem(
            f"{path}.{measure.key}_per_worker" if given else path,
            f"each of {workers} workers needs {show(needed)} of {measure.key}, and beside Ray's "
            f"head there is room for {show(max(most, 0))}",
            f"{other or 'use fewer workers'}, or raise {raises}",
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

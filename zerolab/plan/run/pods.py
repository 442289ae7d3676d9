"""A run's Ray pods, fitted inside the nodes and the quota."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from zerolab.lab.problems import RunPath
from zerolab.lab.run_schema import Run
from zerolab.lab.units import GIB, MIB, format_cpu, format_size
from zerolab.plan.cluster.hardware import Hardware
from zerolab.plan.cluster.nodes import NodePlan, size_for
from zerolab.plan.cluster.resources import (
    BESIDE_WORKERS,
    FILES,
    HEAD,
    PER_GPU,
    SMALLEST_RANK,
    SUBMITTER,
    Resources,
)
from zerolab.plan.findings import Findings
from zerolab.training.contract.records import Pods, WorkerGroup


@dataclass(frozen=True)
class Measure:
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


CPU = Measure("cpu", "cpu_millis", "CPU", 1, 50, format_cpu)
MEMORY = Measure("memory", "memory_bytes", "of memory", MIB, 256 * MIB, format_size)


def worker_pod(pods: Pods, group: WorkerGroup, gpu: bool) -> Resources:
    rank = Resources(pods.rank_cpu_millis, pods.rank_memory_bytes, int(gpu))
    return rank * group.ranks_per_pod + Resources(pods=1)


def job_total(pods: Pods, gpu: bool, has_ray: bool = True) -> Resources:
    """What the quota counts for one submission."""
    workers = (worker_pod(pods, group, gpu) * group.pods for group in pods.groups)
    return sum(workers, HEAD + SUBMITTER if has_ray else Resources())


@dataclass(frozen=True)
class Placement:
    workers: int
    groups: tuple[WorkerGroup, ...]
    places: tuple[tuple[NodePlan, int], ...]
    """Each node that the scheduler may choose, if known, and the most workers that it may get."""

    @property
    def pods(self) -> int:
        """With Ray's own and the file pod."""
        return sum(group.pods for group in self.groups) + BESIDE_WORKERS.pods


def has_gpus_for(path: RunPath, workers: int, hardware: Hardware, findings: Findings) -> bool:
    if workers > hardware.gpus > 0:
        holder = "its nodes and the quota allow" if hardware.only else "the quota has"
        holder = "your limit is" if hardware.gpus == hardware.gpu_limit else holder
        holder = "the computer has" if hardware.is_computer else holder
        message = f"{workers} workers need {workers} GPUs, and {holder} {hardware.gpus}"
        borrow = "; a run with priority: low may use more" * (hardware.gpus == hardware.gpu_limit)
        findings.problem(path.key("workers"), message, f"use at most {hardware.gpus}{borrow}")
        return False
    return True


def place_workers(
    path: RunPath, run: Run, workers: int, hardware: Hardware, findings: Findings
) -> Placement | None:
    assert hardware.quota
    placement, allowed = _placed(path, run, workers, hardware, findings), hardware.quota.pods
    if placement and (count := placement.pods) > allowed:
        message = f"takes {count} pods with Ray's own and the file pod; the quota has {allowed}"
        fix = f"set quota.pods: {count}{_or_fewer(path, run, workers, hardware)}"
        findings.problem(str(path), message, fix)
        findings.growth["quota.pods"] = str(count)
    return placement


def _or_fewer(path: RunPath, run: Run, workers: int, hardware: Hardware) -> str:
    """The most workers whose pods have room and who divide the batch, as the end of a fix."""
    assert hardware.quota
    for count in range(workers - 1, 0, -1):
        if (run.global_batch or 0) % (count * (run.micro_batch or 1)):
            continue
        placement = _placed(path, run, count, hardware, Findings())
        if (
            placement
            and placement.pods <= hardware.quota.pods
            and all(
                (given or measure.of(SMALLEST_RANK))
                <= most_for_a_rank(measure, placement, hardware)
                for measure, given in _asked(run)
            )
        ):
            return f", or set {path.key('workers')}: {count}"
    return ""


def _asked(run: Run) -> tuple[tuple[Measure, int | None], ...]:
    return (CPU, run.cpu_per_worker_millis), (MEMORY, run.memory_per_worker_bytes)


def _placed(
    path: RunPath, run: Run, workers: int, hardware: Hardware, findings: Findings
) -> Placement | None:
    groups = _groups(path, run, workers, hardware.nodes, hardware.gpus > 0, findings)
    if groups is None:
        return None
    groups = tuple(g.model_copy(update={"nodes": g.nodes or hardware.only}) for g in groups)

    def most_on(node: NodePlan) -> int:
        if not hardware.gpus:
            return math.ceil(workers / len(hardware.nodes))
        return sum(
            min(node.room.gpus // group.ranks_per_pod, group.pods) * group.ranks_per_pod
            for group in groups
            if node.name in group.nodes or not group.nodes
        )

    places = tuple((node, ranks) for node in hardware.nodes if (ranks := most_on(node)))
    return Placement(workers, groups, places)


def plan_pods(
    path: RunPath, run: Run, placement: Placement, hardware: Hardware, findings: Findings
) -> Pods:
    """With each worker's fair share, whatever its model takes."""
    cpu, memory = (
        _rank_share(path, run, measure, given, placement, hardware, findings)
        for measure, given in _asked(run)
    )
    return Pods(groups=placement.groups, rank_cpu_millis=cpu, rank_memory_bytes=memory)


def _groups(
    path: RunPath, run: Run, workers: int, nodes: list[NodePlan], gpu: bool, findings: Findings
) -> tuple[WorkerGroup, ...] | None:
    if run.gpus_per_pod and not gpu:
        findings.problem(path.key("gpus_per_pod"), "the lab has no GPUs", "remove it")
        return None
    if run.gpus_per_pod or not (gpu and nodes):
        size = run.gpus_per_pod or 1
        places = sum(node.room.gpus // size for node in nodes) if gpu and nodes else workers
        if workers % size or workers // size > places:
            message = f"the nodes cannot hold {workers} workers as pods of {size} GPUs"
            findings.problem(path.key("gpus_per_pod"), message, "use 1, or remove it")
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


def most_for_a_rank(measure: Measure, placement: Placement, hardware: Hardware) -> int:
    assert hardware.quota
    # The scheduler may put the head on any node, so each keeps room for it.
    rooms = [(hardware.quota, placement.workers), *((n.room, k) for n, k in placement.places)]
    most = min((measure.of(room) - measure.of(BESIDE_WORKERS)) // ranks for room, ranks in rooms)
    return most // measure.unit * measure.unit


def raises(
    measure: Measure, needed: int, placement: Placement, hardware: Hardware
) -> dict[str, str]:
    """The keys of the lab file that must grow for each worker to get that much."""
    assert hardware.quota
    beside, found = measure.of(BESIDE_WORKERS), {}
    total = beside + needed * placement.workers
    # A quota that is not set follows the nodes by itself.
    if (getattr(hardware.lab.quota, measure.field) or total) < total:
        found[f"quota.{measure.key}"] = measure.show(
            total if measure is CPU else math.ceil(total / GIB) * GIB
        )
    for node, ranks in placement.places:
        if measure.of(node.room) < beside + needed * ranks:
            room = Resources(**{measure.field: beside + needed * ranks})
            cores, memory_bytes = size_for(node.role, room)
            key, size = (
                ("cores", cores) if measure is CPU else ("memory", format_size(memory_bytes))
            )
            found[f"nodes.{node.name}.{key}"] = str(size)
    return found


def _rank_share(
    path: RunPath,
    run: Run,
    measure: Measure,
    given: int | None,
    placement: Placement,
    hardware: Hardware,
    findings: Findings,
) -> int:
    of, show, workers, quota = measure.of, measure.show, placement.workers, hardware.quota
    assert quota
    least, most = of(SMALLEST_RANK), most_for_a_rank(measure, placement, hardware)
    needed = given or least
    if given and given < least:
        message = f"{show(given)} is too little for a Ray worker"
        fix = f"use at least {show(least)}"
        if keys := raises(measure, least, placement, hardware):
            fix += f", and set {' and '.join(f'{key}: {size}' for key, size in keys.items())}"
        findings.problem(path.key(f"{measure.key}_per_worker"), message, fix)
    elif needed > most:
        lower = f"use {show(most)}, or " if most >= least else ""
        keys = raises(measure, needed, placement, hardware)
        findings.growth |= {} if given else keys
        findings.problem(
            path.key(f"{measure.key}_per_worker") if given else str(path),
            f"a worker needs {show(needed)} {measure.noun}, and with {workers} of them beside "
            f"Ray's head there is room for {show(max(most, 0))}",
            f"{lower}set {' and '.join(f'{key}: {size}' for key, size in keys.items())}"
            + _or_fewer(path, run, workers, hardware),
        )
    if given:
        return given
    if quota.gpus:
        # A run on half of the GPUs takes half of the quota, head included, so that two fit.
        budget = (of(quota) - of(FILES)) * workers // quota.gpus
        shares = ((of(n.room) - of(BESIDE_WORKERS)) // n.room.gpus for n, _ in placement.places)
        most = min(most, (budget - of(HEAD + SUBMITTER)) // workers, *shares)
    if not hardware.nodes:
        most = min(most, of(PER_GPU))
    return max(least, most // measure.step * measure.step)

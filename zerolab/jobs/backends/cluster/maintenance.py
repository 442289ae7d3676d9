"""Which nodes are in maintenance, and the jobs that are held back for it.

Both are kept in the cluster, so that a drain which was interrupted is known to every command. A
node in maintenance is cordoned, and has an annotation for each reason, with the time as its value.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection
from decimal import Decimal

import tenacity
from kubernetes.utils import parse_quantity

from zerolab.errors import UsageError
from zerolab.jobs.backends.cluster.job_objects import active_jobs, containers, job_path
from zerolab.jobs.backends.cluster.queue import is_held, workload_path
from zerolab.kube import ApiError, Kube, Object, path_of
from zerolab.lab.problems import suggest
from zerolab.plan.cluster.resources import GPU
from zerolab.plan.planner import Plan
from zerolab.plan.published import HELD_ANNOTATION, MAINTENANCE_MAP, MAINTENANCE_PREFIX, NAMESPACE

_NODES = path_of("nodes")
# Members may not list nodes, so they read a copy.
_NOTICE = path_of("configmaps", NAMESPACE, MAINTENANCE_MAP)
_CONTROL_PLANE = "node-role.kubernetes.io/control-plane"
_FORBIDDEN, _CONFLICT = 403, 409


def _marks(node: Object) -> dict[str, str]:
    annotations = node["metadata"].get("annotations", {})
    return {key: at for key, at in annotations.items() if key.startswith(MAINTENANCE_PREFIX)}


def since(node: Object) -> str | None:
    """None unless the node is in maintenance. `kubectl uncordon` ends that too."""
    return min(_marks(node).values(), default=None) if node["spec"].get("unschedulable") else None


def in_maintenance(kube: Kube) -> dict[str, str]:
    """Since when, by node."""
    try:
        return {n["metadata"]["name"]: at for n in kube.items(_NODES) if (at := since(n))}
    except ApiError as error:
        if error.status != _FORBIDDEN:
            raise
    return dict((kube.find(_NOTICE) or {}).get("data", {}))


def _tell_members(kube: Kube) -> None:
    if nodes := in_maintenance(kube):
        # An apply, since steps of one `pulumi up` may come here side by side.
        notice = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": MAINTENANCE_MAP}}
        kube.call("PATCH", _NOTICE, {**notice, "data": nodes}, fieldManager="zerolab", force="true")
    else:
        kube.find(_NOTICE, "DELETE")


def describe(nodes: Collection[str]) -> str:
    return f"{', '.join(nodes)} {'are' if len(nodes) > 1 else 'is'} in maintenance"


def _require_node(name: str, known: Collection[str]) -> None:
    if name not in known:
        raise UsageError(f"the cluster has no node {name}", suggest(name, known))


def nodes_to_drain(kube: Kube, plan: Plan, name: str) -> list[str]:
    """Before that machine goes down. Every job needs the one with /shared."""
    foreign = plan.source == "kubeconfig"
    _require_node(
        name, [n["metadata"]["name"] for n in kube.items(_NODES)] if foreign else plan.nodes
    )
    if name != plan.storage.node:
        return [name]
    return [node.name for node in plan.nodes.values() if node.training or node.name == name]


def resume_node(kube: Kube, name: str) -> None:
    """Also the nodes that were drained for its sake."""
    nodes = kube.items(_NODES)
    # A machine that only serves /shared is no Node, and is known as the others' reason.
    reasons = (key.removeprefix(MAINTENANCE_PREFIX) for node in nodes for key in _marks(node))
    _require_node(name, {*(node["metadata"]["name"] for node in nodes), *reasons})
    end_maintenance(kube, name, wholly=name)


@tenacity.retry(
    retry=tenacity.retry_if_exception(lambda error: getattr(error, "status", None) == _CONFLICT),
    stop=tenacity.stop_after_attempt(20),
    reraise=True,
)
def _change_nodes(kube: Kube, change_for: Callable[[Object], Object | None]) -> None:
    """Only as each was read, since steps of one `pulumi up` mark and unmark them side by side."""
    for node in kube.items(_NODES):
        if change := change_for(node):
            change["metadata"]["resourceVersion"] = node["metadata"]["resourceVersion"]
            kube.merge(f"{_NODES}/{node['metadata']['name']}", change)
    _tell_members(kube)


def begin_maintenance(kube: Kube, nodes: Collection[str], reason: str) -> None:
    key, now = f"{MAINTENANCE_PREFIX}{reason}", time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())

    def marked(node: Object) -> Object | None:
        if node["metadata"]["name"] not in nodes:
            return None
        # Marks that an uncordon has outdated would keep the node cordoned after this drain.
        marks = _marks(node) if since(node) else dict.fromkeys(_marks(node))
        annotations = {**marks, key: marks.get(key) or now}
        return {"metadata": {"annotations": annotations}, "spec": {"unschedulable": True}}

    _change_nodes(kube, marked)


def end_maintenance(kube: Kube, reason: str, wholly: str | None = None) -> None:
    """Takes that reason off every node, and all reasons off the node `wholly`."""
    key = f"{MAINTENANCE_PREFIX}{reason}"

    def unmarked(node: Object) -> Object | None:
        name, marks = node["metadata"]["name"], _marks(node)
        ended = [mark for mark in marks if mark == key or name == wholly]
        change: Object = {"metadata": {"annotations": dict.fromkeys(ended)}}
        if len(ended) == len(marks):
            change["spec"] = {"unschedulable": None}
        return change if ended else None

    _change_nodes(kube, unmarked)
    release_jobs(kube, [job for job in active_jobs(kube) if is_held(job)])


def hold(kube: Kube, job: Object) -> None:
    """Takes its pods away. It keeps its place in the queue, and is in nobody's way there."""
    _mark_held(kube, job, "true")
    _set_running(kube, job, False)


def release_jobs(kube: Kube, jobs: list[Object]) -> list[Object]:
    """Lets those go on for which the nodes outside maintenance are enough, and returns them."""
    nodes = kube.items(_NODES) if jobs else []
    released = [job for job in jobs if not any(map(since, nodes)) or _fits(job, nodes)]
    for job in released:
        _set_running(kube, job, True)
        _mark_held(kube, job, None)
    return released


def _mark_held(kube: Kube, job: Object, value: str | None) -> None:
    kube.merge(job_path(job), {"metadata": {"annotations": {HELD_ANNOTATION: value}}})


def _set_running(kube: Kube, job: Object, running: bool) -> None:
    if workload := workload_path(kube, job):
        kube.merge(workload, {"spec": {"active": running}})
    else:
        kube.merge(job_path(job), {"spec": {"suspend": not running}})


def _fits(job: Object, nodes: list[Object]) -> bool:
    """By sums. If its pods find no place after all, Kueue takes the job back into the queue."""
    left: Counter[str] = Counter()
    for node in nodes:
        taints = (taint["key"] for taint in node["spec"].get("taints", []))
        if not node["spec"].get("unschedulable") and all(key == GPU for key in taints):
            left.update(_amounts(node["status"]["allocatable"], 1))
    for count, container in containers(job):
        left.subtract(_amounts(container.get("resources", {}).get("requests", {}), count))
    return all(amount >= 0 for amount in left.values())


def _amounts(quantities: Object, times: int) -> dict[str, Decimal]:
    return {key: parse_quantity(quantities.get(key, 0)) * times for key in ("cpu", "memory", GPU)}


def blocking_taints(node: Object) -> list[str]:
    """As KEY:EFFECT. Without those that Kubernetes sets itself, or that jobs tolerate."""
    is_control_plane = _CONTROL_PLANE in node["metadata"].get("labels", {})
    return [
        f"{taint['key']}:{taint['effect']}"
        for taint in node["spec"].get("taints", [])
        if taint["effect"] != "PreferNoSchedule"
        and taint["key"] not in (GPU, _CONTROL_PLANE if is_control_plane else None)
        and not taint["key"].startswith("node.kubernetes.io/")
    ]

"""A short all-reduce over every GPU, or over one CPU rank on each node, in pods like a run's."""

import secrets
import time
from pathlib import Path

from zerolab.errors import ZerolabError
from zerolab.jobs.backends.cluster.job_objects import active_jobs
from zerolab.jobs.backends.cluster.queue import is_held
from zerolab.jobs.backends.cluster.submit import require_gpus
from zerolab.jobs.backends.cluster.training_pod import training_pod
from zerolab.kube import ApiError, Kube, Object, path_of, why_waiting
from zerolab.plan.cluster.resources import SMALLEST_RANK, Resources
from zerolab.plan.planner import Plan
from zerolab.plan.published import NAMESPACE
from zerolab.verify.outcomes import SkippedError

LIMIT_S = 180
_RANKS = Path(__file__).with_name("all_reduce_ranks.py")
_PODS = path_of("pods", NAMESPACE)
_FIX = "see 'The all-reduce fails' in docs/administrator/troubleshooting.md"


def check_all_reduce(kube: Kube, plan: Plan) -> str:
    if not all(map(is_held, active_jobs(kube))):
        raise SkippedError("a run is under way")
    assert plan.quota
    backend = "nccl" if plan.quota.gpus else "gloo"
    shares = _shares(plan, plan.quota)
    world = sum(ranks for _, ranks in shares)
    require_gpus(kube, world if plan.quota.gpus else 0)
    deadline = time.monotonic() + LIMIT_S
    names: list[str] = []
    try:
        master, first = "", 0
        for node, ranks in shares:
            pod = _pod(plan, node, master, (backend, first, ranks, world))
            names.append(_create(kube, pod))
            first += ranks
            while not master:
                master = _look(kube, names, deadline)[0]["status"].get("podIP", "")
        while {pod["status"]["phase"] for pod in _look(kube, names, deadline)} != {"Succeeded"}:
            pass
        timing = kube.log(NAMESPACE, names[0], "ray").splitlines()[-1]
    finally:
        for name in names:
            kube.find(f"{_PODS}/{name}", "DELETE", gracePeriodSeconds="1")
    return f"{world} rank(s) in {len(names)} pod(s) agree over {backend}: {timing}"


def _shares(plan: Plan, quota: Resources) -> list[tuple[str | None, int]]:
    """Each pod's node, and its ranks."""
    if not quota.gpus:
        return [(name, 1) for name, node in plan.nodes.items() if node.training] or [(None, 1)]
    if not plan.nodes:
        return [(None, 1)] * min(quota.gpus, 2)
    shares: list[tuple[str | None, int]] = []
    left = quota.gpus
    for name, node in plan.nodes.items():
        if ranks := min(left, node.room.gpus):
            shares.append((name, ranks))
            left -= ranks
    return shares


def _pod(plan: Plan, node: str | None, master: str, job: tuple[str, int, int, int]) -> Object:
    backend, _, ranks, _ = job
    size = (SMALLEST_RANK + Resources(gpus=int(backend == "nccl"))) * ranks
    spec = training_pod(plan.runtime, size, {"MASTER_PORT": "29500", "OMP_NUM_THREADS": "1"})
    own = {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    [container] = spec["containers"]
    container["env"].append({"name": "MASTER_ADDR", **({"value": master} if master else own)})
    container["command"] = ["python", "-c", _RANKS.read_text("utf-8"), *map(str, job)]
    # The deadline frees the GPUs even if this command is killed.
    spec |= {"nodeName": node, "restartPolicy": "Never", "activeDeadlineSeconds": LIMIT_S}
    return {"metadata": {"name": f"zerolab-all-reduce-{secrets.token_hex(3)}"}, "spec": spec}


def _create(kube: Kube, pod: Object) -> str:
    try:
        return str(kube.call("POST", _PODS, pod)["metadata"]["name"])
    except ApiError as error:
        if "exceeded quota" in error.message:
            raise SkippedError("the quota has no room for its pods now") from None
        raise


def _look(kube: Kube, names: list[str], deadline: float) -> list[Object]:
    """The pods, a moment later. Raises if one has failed, or the time is up."""
    time.sleep(0.5)
    pods = [kube.call("GET", f"{_PODS}/{name}") for name in names]
    late = time.monotonic() > deadline
    for name, pod in zip(names, pods, strict=True):
        status = pod["status"]
        if status["phase"] == "Failed" or (late and status["phase"] != "Succeeded"):
            words = why_waiting(pod) or status.get("message") or kube.log(NAMESPACE, name, "ray")
            what = f"did not end in {LIMIT_S} s" if late else "failed"
            ending = "\n".join(words.splitlines()[-6:])
            raise ZerolabError(f"it {what} on {pod['spec'].get('nodeName')}: {ending}", _FIX)
    return pods

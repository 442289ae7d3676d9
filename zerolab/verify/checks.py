"""Each check returns what it found, or raises with what is wrong and how to mend it."""

import contextlib
import functools
import secrets
import shlex
import time
from collections.abc import Callable

from kubernetes.utils import parse_quantity

from zerolab import versions
from zerolab.addons import KUBERAY, KUEUE
from zerolab.checks import Check, exit_code
from zerolab.errors import UnreachableError, ZerolabError
from zerolab.jobs.backends.cluster import maintenance
from zerolab.jobs.backends.cluster.connect import in_reach, open_files, open_files_in
from zerolab.jobs.backends.cluster.job_objects import RAYJOBS
from zerolab.jobs.storage.files import Files
from zerolab.kube import ApiError, Kube, Object, condition, is_ready, path_of
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import SHARED
from zerolab.plan import published
from zerolab.plan.cluster.kubernetes import describe_support, is_upgrade_due, minor_of
from zerolab.plan.cluster.queue import queue_of
from zerolab.plan.cluster.resources import GPU, Resources
from zerolab.plan.planner import Plan
from zerolab.plan.published import NAMESPACE, SYSTEM_NAMESPACE
from zerolab.plan.spaces import namespace_of
from zerolab.verify.all_reduce import check_all_reduce
from zerolab.verify.gpus import check_gpus
from zerolab.verify.members import check_isolation, check_limits
from zerolab.verify.outcomes import REPAIR, SkippedError, WeakError, require_ready

_REDEPLOY = "run `pulumi up --refresh`"
_RETRY_S = 3
_PROBE = f"{SHARED}/.verify"


def run_checks(
    kube: Kube, plan: Plan, wait_s: float = 0, after_update: bool = False
) -> list[Check]:
    """For `wait_s`, a lab that does not pass is taken to be starting, and is checked again.

    `after_update` accepts nodes in maintenance, and a lab file with edits that are not deployed.
    """
    deadline = time.monotonic() + wait_s
    while time.monotonic() < deadline:
        # An API server refuses everyone until it has read its roles.
        with contextlib.suppress(UnreachableError, ApiError):
            if not exit_code(checks := _run_once(kube, plan, after_update)):
                return checks
        time.sleep(_RETRY_S)
    return _run_once(kube, plan, after_update)


def _run_once(kube: Kube, plan: Plan, after_update: bool) -> list[Check]:
    checks: dict[str, Callable[[Kube, Plan], str]] = {
        "nodes": functools.partial(_nodes, allow_maintenance=after_update),
        "dns": _dns,
        "operator": _operator,
        "queue": _queue,
        "storage": _storage,
        "gpus": check_gpus,
        "all-reduce": check_all_reduce,
        "configmaps": _config_maps,
        "quota": _quota,
        "isolation": check_isolation,
        "limits": check_limits,
    }
    if after_update:
        del checks["configmaps"], checks["quota"], checks["isolation"], checks["limits"]
    results = [_kubernetes(kube, plan)]
    for name, check in checks.items():
        try:
            if check is check_all_reduce and (exit_code(results) or not plan.quota):
                raise SkippedError("it runs once the checks above pass")
            results.append(Check(name, "ok", check(kube, plan)))
        except SkippedError as error:
            results.append(Check(name, "skipped", error.message))
        except WeakError as error:
            results.append(Check(name, "warning", error.message, error.fix))
        except ZerolabError as error:
            results.append(Check.of_error(name, error))
    return results


def _kubernetes(kube: Kube, plan: Plan) -> Check:
    version = kube.call("GET", "/version")["gitVersion"].removeprefix("v")
    if not plan.kubernetes or minor_of(version) not in versions.KUBERNETES_MINORS:
        return Check("kubernetes", "ok", f"Kubernetes {version}")
    # A sandbox has no way out, and is not worth a build from source.
    is_due = plan.source != "sandbox" and is_upgrade_due(version)
    return Check("kubernetes", "warning" if is_due else "ok", describe_support(version))


def _nodes(kube: Kube, plan: Plan, allow_maintenance: bool) -> str:
    live = {node["metadata"]["name"]: node for node in kube.items(path_of("nodes"))}
    names = [name for name, node in plan.nodes.items() if node.role != "storage"] or list(live)
    cordoned = [name for name in names if live.get(name, {}).get("spec", {}).get("unschedulable")]
    away = [name for name in cordoned if maintenance.since(live[name])]
    if away and not allow_maintenance:
        fix = f"when the work is done: zerolab node resume STACK {away[0]}"
        raise ZerolabError(maintenance.describe(away), fix)
    if by_hand := [name for name in cordoned if name not in away and plan.nodes]:
        message = f"cordoned by hand, so no job starts there: {', '.join(by_hand)}"
        raise ZerolabError(message, f"kubectl uncordon {' '.join(by_hand)}")
    if bad := [name for name in names if name not in live or not is_ready(live[name])]:
        fix = "check that the machine is running, and see `journalctl -u kubelet` on it"
        raise ZerolabError(f"not Ready: {', '.join(bad)}", fix)
    for name in names if plan.source != "kubeconfig" else ():
        for taint in maintenance.blocking_taints(live[name]):
            fix = shlex.join(["kubectl", "taint", "node", name, f"{taint}-"])
            raise ZerolabError(f"{name} has the taint {taint}, so no job starts there", fix)
    for name, node in plan.nodes.items():
        offered = live[name]["status"]["allocatable"] if name in live else {}
        if (found := int(offered.get(GPU, 0))) < node.room.gpus:
            message = f"{name} offers {found} of its {node.room.gpus} GPUs"
            raise ZerolabError(message, "check NVIDIA's driver and device plugin on it")
    return f"Ready: {', '.join(names)}"


def _on_each_node(kube: Kube, plan: Plan, probe: Callable[[Files], None], fix: str) -> str:
    """Runs `probe` in a pod on every node that takes training pods, and returns their names."""
    selector = f"{published.APP_LABEL}={published.NODE_POD}"
    pods = {
        pod["spec"].get("nodeName", ""): pod
        for pod in kube.items(path_of("pods", SYSTEM_NAMESPACE), selector)
    }
    names = [name for name, node in plan.nodes.items() if node.training] or sorted(pods)
    for name in names or ["any node"]:
        if name not in pods or not is_ready(pods[name]):
            raise ZerolabError(f"the pod {published.NODE_POD} is not running on {name}", REPAIR)
        with open_files_in(kube, SYSTEM_NAMESPACE, pods[name]["metadata"]["name"]) as files:
            try:
                probe(files)
            except UnreachableError:
                raise
            except ZerolabError as error:
                raise ZerolabError(f"on {name}: {error.message}", fix) from None
    return ", ".join(names)


def _dns(kube: Kube, plan: Plan) -> str:
    expected = kube.call("GET", path_of("services", "default", "kubernetes"))["spec"]["clusterIP"]

    def resolve(files: Files) -> None:
        if (found := files.ask("resolve", name="kubernetes.default.svc")["address"]) != expected:
            raise ZerolabError(f"kubernetes.default.svc is {found}, not {expected}")

    fix = "see the coredns pods in kube-system; nodes must reach each other on UDP 8472"
    return f"cluster names resolve on {_on_each_node(kube, plan, resolve, fix)}"


def _operator(kube: Kube, _: Plan) -> str:
    require_ready(kube, KUBERAY.deployment)
    if kube.find(path_of(RAYJOBS, NAMESPACE), limit="1") is None:
        raise ZerolabError("the cluster does not know RayJobs", _REDEPLOY)
    return "KubeRay is running"


def _queue(kube: Kube, plan: Plan) -> str:
    if not plan.lab.queue:
        raise SkippedError("the lab has none")
    require_ready(kube, KUEUE.deployment)
    require_ready(kube, published.KEEPER)
    queues = {user: queue_of(plan.lab, user) for user in (ADMINISTRATOR, *plan.lab.users)}
    for user, name in queues.items():
        queue = kube.find(path_of("kueue.x-k8s.io/v1beta2/localqueues", namespace_of(user), name))
        if (active := condition(queue or {}, "Active")).get("status") != "True":
            why = active.get("message", "it is missing, or Kueue has not seen it")
            raise ZerolabError(f"the queue of {user} takes no jobs: {why}", _fix_for(kube, queue))
    return f"Kueue is running, and these take jobs: {', '.join(sorted(set(queues.values())))}"


def _fix_for(kube: Kube, queue: Object | None) -> str:
    """The fix for a LocalQueue that takes no jobs."""
    if not queue:
        return _REDEPLOY
    release = """--type=merge -p '{"spec":{"stopPolicy":"None"}}'"""
    metadata, parent = queue["metadata"], queue["spec"]["clusterQueue"]
    found = kube.find(path_of("kueue.x-k8s.io/v1beta2/clusterqueues", None, parent))
    if (found or {}).get("spec", {}).get("stopPolicy", "None") != "None":
        return f"kubectl patch clusterqueue/{parent} {release}"
    if queue["spec"].get("stopPolicy", "None") != "None":
        return f"kubectl -n {metadata['namespace']} patch localqueue/{metadata['name']} {release}"
    return REPAIR


def _storage(kube: Kube, plan: Plan) -> str:
    with open_files(kube) as reader:

        def write(files: Files) -> None:
            # A draft, which goes when the session ends.
            path, mark = files.ask("draft", path=_PROBE)["path"], secrets.token_bytes(16)
            files.append(path, mark)
            if reader.tail(path) != mark:
                raise ZerolabError(f"what was written to {SHARED} is not seen in {NAMESPACE}")

        fix = "the export must have space, and be writable by user 1000 from every node"
        return f"{SHARED} is written from {_on_each_node(kube, plan, write, fix)}, and read back"


def _config_maps(kube: Kube, plan: Plan) -> str:
    expected = published.config_maps(plan)
    wrong, added = [], False
    for name, files in expected.items():
        if not (live := kube.find(path_of("configmaps", NAMESPACE, name))):
            wrong.append(f"{name} is missing")
            continue
        data = live.get("data", {})
        added |= bool(data.keys() - files.keys())
        wrong += [
            f"{name}/{key} differs"
            for key in sorted({*files, *data})
            if files.get(key) != data.get(key)
        ]
    if wrong:
        raise ZerolabError(f"not as planned: {'; '.join(wrong)}", REPAIR if added else _REDEPLOY)
    return f"all {len(expected)} are as planned"


def _quota(kube: Kube, plan: Plan) -> str:
    live = kube.find(path_of("resourcequotas", NAMESPACE, published.QUOTA))
    if not (live and plan.quota):
        raise ZerolabError(f"there is no {published.QUOTA}", _REDEPLOY)
    for key, amount in plan.quota.as_quota().items():
        found = live["spec"].get("hard", {}).get(key)
        if found is None or parse_quantity(found) != parse_quantity(amount):
            raise ZerolabError(f"its {key} is {found}, and the plan has {amount}", _REDEPLOY)
    for other in in_reach(kube, "resourcequotas"):
        namespace, name = other["metadata"]["namespace"], other["metadata"]["name"]
        if (namespace, name) != (NAMESPACE, published.QUOTA) and plan.source != "kubeconfig":
            fix = f"kubectl -n {namespace} delete resourcequota {name}"
            raise ZerolabError(f"the queue does not know of the quota {name} in {namespace}", fix)
    greedy = Resources(1, 2**20, plan.quota.gpus + 1)
    container = {"name": "greedy", "image": plan.runtime.image, "resources": greedy.as_container()}
    pod = {"metadata": {"generateName": "zerolab-verify-"}, "spec": {"containers": [container]}}
    asking = f"a pod that asks for {greedy.gpus} GPU{'s' * (greedy.gpus > 1)}"
    try:
        # A dry run passes through the same admission, and cannot leave a pod behind.
        kube.call("POST", path_of("pods", NAMESPACE), pod, dryRun="All")
    except ApiError as error:
        if "exceeded quota" in error.message and GPU in error.message:
            return f"{asking} is refused: {error.message[error.message.index('exceeded quota') :]}"
        raise
    raise ZerolabError(f"{asking} was admitted", "turn on the API server's ResourceQuota admission")

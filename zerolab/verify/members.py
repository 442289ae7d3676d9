"""Whether this lab's cluster and storage do keep members apart, and within their limits."""

from zerolab.errors import ZerolabError
from zerolab.jobs.backends.cluster.connect import open_files, open_files_in
from zerolab.kube import ApiError, Kube, is_ready, path_of
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import SHARED
from zerolab.lab.units import format_size
from zerolab.plan.planner import Plan
from zerolab.plan.published import APP_LABEL, MODEL_CACHE, NODE_POD, SHARED_CLAIM, SYSTEM_NAMESPACE
from zerolab.plan.spaces import namespace_of
from zerolab.verify.outcomes import REPAIR, SkippedError, WeakError, require_ready


def check_isolation(kube: Kube, plan: Plan) -> str:
    if not plan.lab.users:
        raise SkippedError("the lab has no members")
    member = min(plan.lab.users)
    _require_own_folder_only(kube, plan, member)
    require_ready(kube, MODEL_CACHE)
    if _is_reached(kube, member):
        message = f"NetworkPolicies are not enforced: other namespaces reach the pods of {member}"
        if plan.source == "kubeconfig":
            raise WeakError(message, "give the cluster a network plugin that enforces them")
        raise ZerolabError(message, f"{REPAIR}; see the logs of kube-router in kube-flannel")
    return f"a pod of {member} can mount only their own folder, and no other's pod reaches it"


def _require_own_folder_only(kube: Kube, plan: Plan, member: str) -> None:
    container = {
        "name": "curious",
        "image": plan.runtime.image,
        "securityContext": {"capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "all", "mountPath": SHARED}],
    }
    volume = {"name": "all", "persistentVolumeClaim": {"claimName": SHARED_CLAIM}}
    spec = {"containers": [container], "volumes": [volume]}
    pod = {"metadata": {"generateName": "zerolab-verify-"}, "spec": spec}
    try:
        kube.call("POST", path_of("pods", namespace_of(member)), pod, dryRun="All")
    except ApiError as error:
        if "subPath" in error.message:
            return
        raise ZerolabError(
            f"the namespace of {member} takes no pod: {error.message}", REPAIR
        ) from None
    raise ZerolabError(f"a pod of {member} could mount everyone's folders", REPAIR)


def _is_reached(kube: Kube, member: str) -> bool:
    """A pod that may connect must get through, or a broken network would pass."""
    pods = kube.items(path_of("pods", SYSTEM_NAMESPACE), f"{APP_LABEL}={NODE_POD}")
    with open_files(kube, member) as theirs:
        reply = theirs.ask("listen")
        listening = {key: reply[key] for key in ("address", "port")}
        for pod in filter(is_ready, pods):
            with open_files_in(kube, SYSTEM_NAMESPACE, pod["metadata"]["name"]) as allowed:
                if not allowed.ask("connects", **listening)["connected"]:
                    node = pod["spec"]["nodeName"]
                    raise ZerolabError(f"the lab's pod on {node} cannot reach {member}'s", REPAIR)
        with open_files(kube, ADMINISTRATOR) as stranger:
            return bool(stranger.ask("connects", **listening)["connected"])


def check_limits(kube: Kube, plan: Plan) -> str:
    limits = {name: size for name, user in plan.lab.users.items() if (size := user.storage_bytes)}
    if not limits:
        raise SkippedError("no member has a storage limit")
    kinds: dict[str, list[str]] = {}
    for name, size in sorted(limits.items()):
        with open_files(kube, name) as files:
            room = files.room()
        if room.limit_bytes != size:
            raise ZerolabError(f"that of {name} is not deployed", "run `pulumi up`")
        kind = "hard" if room.limit_is_hard else "checked at put and at submission only"
        kinds.setdefault(kind, []).append(f"{name} ({format_size(size)})")
    return "; ".join(f"{kind}: {', '.join(names)}" for kind, names in kinds.items())

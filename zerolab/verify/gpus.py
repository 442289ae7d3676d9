"""nvidia-smi on each GPU node. It runs in the device plugin's pod, and so takes no GPU."""

from zerolab.errors import ZerolabError
from zerolab.kube import Kube, is_ready, path_of
from zerolab.plan.planner import Plan
from zerolab.plan.published import APP_LABEL, DEVICE_PLUGIN, SYSTEM_NAMESPACE
from zerolab.verify.outcomes import SkippedError

_QUERY = ("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
_FIX = "see `sudo dmesg | grep NVRM` on the node, and docs/administrator/troubleshooting.md"


def check_gpus(kube: Kube, plan: Plan) -> str:
    nodes = {name: node.room.gpus for name, node in plan.nodes.items() if node.room.gpus}
    if plan.source == "kubeconfig":
        raise SkippedError("the driver and the device plugin are the cluster's own")
    if not nodes:
        raise SkippedError("the lab has none")
    plugins = kube.items(path_of("pods", SYSTEM_NAMESPACE), f"{APP_LABEL}={DEVICE_PLUGIN}")
    pods = {pod["spec"]["nodeName"]: pod["metadata"]["name"] for pod in filter(is_ready, plugins)}
    found = []
    for name, count in nodes.items():
        if name not in pods:
            raise ZerolabError(f"{DEVICE_PLUGIN} is not running on {name}", _FIX)
        with kube.execute(SYSTEM_NAMESPACE, pods[name], _QUERY) as process:
            succeeded, printed = process.finish()
        cards = printed.splitlines()
        if not succeeded:
            raise ZerolabError(f"nvidia-smi fails on {name}: {printed}", _FIX)
        if len(cards) < count:
            raise ZerolabError(f"nvidia-smi finds {len(cards)} of the {count} on {name}", _FIX)
        found.append(f"{name} has {len(cards)} x {cards[0].replace(', ', ' with driver ')}")
    return "; ".join(found)

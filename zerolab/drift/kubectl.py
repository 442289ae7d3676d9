"""How a report names an object of the cluster, and a command for it."""

import shlex

from zerolab.drift.report import HERE, Command
from zerolab.drift.state import Deployed
from zerolab.kube import Object
from zerolab.plan.published import NAMESPACE, SYSTEM_NAMESPACE

_ADMIN = "/etc/kubernetes/admin.conf"
_UNNAMED = (None, NAMESPACE, SYSTEM_NAMESPACE, "kube-flannel")


def resource_name(item: Object) -> str:
    """With its namespace, unless that is one which every lab has."""
    namespace, name = item["metadata"].get("namespace"), item["metadata"]["name"]
    return f"{item['kind']}/{name if namespace in _UNNAMED else f'{namespace}/{name}'}"


def kubectl(deployed: Deployed, item: Object, verb: str, *arguments: str) -> Command:
    where, metadata = deployed.control_plane, item["metadata"]
    words = ["kubectl", "--kubeconfig", _ADMIN if where else deployed.kubeconfig]
    words += ["-n", metadata["namespace"]] if "namespace" in metadata else []
    target = item["kind"].lower(), metadata["name"]
    words += [verb, *(target if verb == "taint" else ["/".join(target)]), *arguments]
    return Command(where or HERE, shlex.join(words))

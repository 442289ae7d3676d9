"""Finding a deployed lab's cluster, and the pods in it."""

import json
import time

from zerolab.errors import UnreachableError
from zerolab.kube import Kube, is_ready, path_of
from zerolab.lab.reader import LAB_KEY, read_lab
from zerolab.lab.stack import Stack
from zerolab.plan.published import APP_LABEL, FILES_POD, NAMESPACE
from zerolab.tools import pulumi

_FILE_POD_WAIT_S = 20


def connect(stack: Stack) -> Kube:
    """Works also while the lab file has problems, so that a job can always be stopped."""
    try:
        path = read_lab(stack).document.data["config"][LAB_KEY]["kubeconfig"]
    except (KeyError, TypeError):
        path = None
    return Kube(str(stack.local_path(path)) if isinstance(path, str) else _stack_kubeconfig(stack))


def _stack_kubeconfig(stack: Stack) -> str:
    outputs = pulumi.ask(stack, "stack", "output", "--json", "--show-secrets")
    if not (kubeconfig := json.loads(outputs).get("kubeconfig")):
        raise UnreachableError(f"{stack.name} is not deployed", f"run `pulumi up -s {stack.name}`")
    return str(kubeconfig)


def file_pod(kube: Kube) -> str:
    deadline = time.monotonic() + _FILE_POD_WAIT_S
    while pods := kube.items(path_of("pods", NAMESPACE), f"{APP_LABEL}={FILES_POD}"):
        if ready := [pod for pod in pods if is_ready(pod)]:
            return str(ready[0]["metadata"]["name"])
        if time.monotonic() > deadline:
            break
        time.sleep(1)
    raise UnreachableError(
        f"the pod {FILES_POD}, through which /shared is reached, is not running",
        "run `pulumi up`, then `zerolab verify`",
    )

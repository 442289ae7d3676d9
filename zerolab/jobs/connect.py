"""Finding a deployed lab's cluster, and the pods in it."""

import json
import os
import shutil
import subprocess
import time

from zerolab.errors import UnreachableError
from zerolab.kube import Kube, is_ready, path_of
from zerolab.lab.reader import LAB_KEY, read_lab
from zerolab.lab.stack import Stack
from zerolab.plan.published import APP_LABEL, FILES_POD, NAMESPACE
from zerolab.tools import pulumi

_PULUMI_TIMEOUT_S = 60
_FILE_POD_WAIT_S = 20


def connect(stack: Stack) -> Kube:
    """Works also while the lab file has problems, so that a job can always be stopped."""
    try:
        path = read_lab(stack).document.data["config"][LAB_KEY]["kubeconfig"]
    except (KeyError, TypeError):
        path = None
    return Kube(str(stack.local_path(path)) if isinstance(path, str) else _stack_kubeconfig(stack))


def _stack_kubeconfig(stack: Stack) -> str:
    environment = {**os.environ, **pulumi.environment()}
    if not shutil.which("pulumi", path=environment["PATH"]):
        raise UnreachableError("Pulumi is not installed", "run `zerolab tools install`")
    command = ["pulumi", "stack", "output", "--json", "--show-secrets", "--non-interactive"]
    try:
        result = subprocess.run(
            [*command, "--stack", stack.name],
            cwd=stack.project,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_PULUMI_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise UnreachableError(
            f"Pulumi's backend did not answer in {_PULUMI_TIMEOUT_S} s"
        ) from None
    if result.returncode:
        raise UnreachableError(
            f"Pulumi could not read the stack {stack.name}: {result.stderr.strip()}",
            f"if it is new, run `pulumi stack init {stack.name} && pulumi up`; if it is deployed, "
            "use the same backend and passphrase (those of `make demo` are in .zerolab/env)",
        )
    if not (kubeconfig := json.loads(result.stdout).get("kubeconfig")):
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

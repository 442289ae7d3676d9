"""Finding a deployed lab's cluster, and the pods in it."""

import contextlib
import functools
import time
from collections.abc import Iterator

from zerolab.errors import UnreachableError
from zerolab.jobs.storage.files import AGENT, Files, PodFiles
from zerolab.kube import Kube, Object, is_ready, path_of
from zerolab.lab.access_file import AccessFile, find_access
from zerolab.lab.reader import LAB_KEY, read_lab
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import Stack, find_stack, stack_named
from zerolab.plan.published import APP_LABEL, FILES_POD, MEMBER_USERNAME
from zerolab.plan.spaces import namespace_of, user_in
from zerolab.tools import pulumi

_FILE_POD_WAIT_S = 20


def connect(stack: Stack) -> Kube:
    """Works also while the lab file has problems, so that a job can always be stopped."""
    try:
        path = read_lab(stack).document.data["config"][LAB_KEY]["kubeconfig"]
    except (KeyError, TypeError):
        path = None
    return Kube(str(stack.local_path(path)) if isinstance(path, str) else _stack_kubeconfig(stack))


def named(word: str) -> Stack | AccessFile:
    """STACK on the command line, which for a member is their kubeconfig or its lab's name."""
    return (None if stack_named(word).file.is_file() else find_access(word)) or find_stack(word)


def reach(word: str) -> Kube:
    lab = named(word)
    return connect(lab) if isinstance(lab, Stack) else Kube(str(lab.file), lab.context)


@functools.lru_cache(8)
def whoami(kube: Kube) -> str:
    """A member's name as the cluster has it. Anyone else is the administrator."""
    path = path_of("authentication.k8s.io/v1/selfsubjectreviews")
    name: str = kube.call("POST", path, {})["status"]["userInfo"]["username"]
    return name.removeprefix(MEMBER_USERNAME) if name.startswith(MEMBER_USERNAME) else ADMINISTRATOR


def in_reach(kube: Kube, resource: str, selector: str = "") -> list[Object]:
    """A member's own objects of that kind, or for the administrator everyone's."""
    user = whoami(kube)
    path = path_of(resource, None if user == ADMINISTRATOR else namespace_of(user))
    return [item for item in kube.items(path, selector) if user_in(item["metadata"]["namespace"])]


def _stack_kubeconfig(stack: Stack) -> str:
    if not (kubeconfig := pulumi.outputs(stack).get("kubeconfig")):
        raise UnreachableError(f"{stack.name} is not deployed", f"run `pulumi up -s {stack.name}`")
    return str(kubeconfig)


def file_pod(kube: Kube, user: str = ADMINISTRATOR) -> str:
    deadline = time.monotonic() + _FILE_POD_WAIT_S
    while pods := kube.items(path_of("pods", namespace_of(user)), f"{APP_LABEL}={FILES_POD}"):
        if ready := [
            pod for pod in pods if is_ready(pod) and "deletionTimestamp" not in pod["metadata"]
        ]:
            return str(ready[0]["metadata"]["name"])
        if time.monotonic() > deadline:
            break
        time.sleep(1)
    raise UnreachableError(
        f"the pod {FILES_POD}, through which /shared is reached, is not running",
        "run `pulumi up`, then `zerolab verify`",
    )


@contextlib.contextmanager
def open_files(kube: Kube, user: str | None = None) -> Iterator[Files]:
    """As that user sees them. Default: whoever asks."""
    user = user or whoami(kube)
    with open_files_in(kube, namespace_of(user), file_pod(kube, user), user) as files:
        yield files


@contextlib.contextmanager
def open_files_in(
    kube: Kube, namespace: str, pod: str, user: str = ADMINISTRATOR
) -> Iterator[Files]:
    with kube.execute(namespace, pod, ["python", "-c", AGENT.read_text("utf-8")]) as process:
        yield PodFiles(process, user)

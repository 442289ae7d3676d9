"""The standing pod through which someone reaches their /shared, and their share of the Secrets."""

import base64
from collections.abc import Iterable
from pathlib import Path

import pulumi

from zerolab.components.cluster.manifests import (
    UNPRIVILEGED,
    Manifest,
    Namespace,
    declare,
    manifest,
    workload,
)
from zerolab.components.tenancy.training_space import NFS_OPTIONS
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import SHARED
from zerolab.plan.cluster import runtime
from zerolab.plan.cluster.resources import FILES, GPU
from zerolab.plan.planner import Plan
from zerolab.plan.published import ENVIRONMENTS_CLAIM, FILES_POD, LAB_SECRETS, SHARED_CLAIM
from zerolab.plan.spaces import NOTIFY_SETTINGS, RECORDS, volume_mounts

# The first pull of the image and the first install fetch over 10 GB together.
FIRST_START_S = 3600


def environment(variables: dict[str, str]) -> list[dict[str, str]] | None:
    return [{"name": name, "value": value} for name, value in variables.items() if value] or None


def whole_export(plan: Plan, nfs_server: str) -> Manifest:
    """As a volume, for the lab's own pods, which have no claim."""
    return {"name": "shared", "nfs": {"server": nfs_server, "path": plan.storage.path}}


def idle_pod(plan: Plan, resources: object, shared: object, user: str = ADMINISTRATOR) -> Manifest:
    """A pod that waits, with /shared mounted, for commands to be run in it."""
    # `train` asks here whether pods reach the hub.
    variables = {"HTTPS_PROXY": plan.network.proxy, "NO_PROXY": plan.network.no_proxy}
    if member := plan.lab.users.get(user):
        variables |= {"STORAGE_LIMIT": str(member.storage_bytes or ""), "MEMBER": user}
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"
    return {
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 1,
        "tolerations": [{"key": GPU, "operator": "Exists"}],
        "securityContext": {"runAsUser": runtime.POD_USER, "runAsGroup": runtime.POD_GROUP},
        "containers": [
            {
                "name": "idle",
                "image": plan.runtime.image,
                "command": ["sleep", "infinity"],
                "env": environment(variables),
                "resources": resources,
                "securityContext": UNPRIVILEGED,
                "volumeMounts": volume_mounts(user, "shared"),
            }
        ],
        "volumes": [shared],
    }


def file_pod(plan: Plan, user: str) -> Manifest:
    resources = FILES.as_container()
    if user != ADMINISTRATOR:
        # It sleeps, and so takes nothing from what the queue gives out.
        resources["requests"] = {"cpu": "0", "memory": "0"}
        resources["limits"]["cpu"] = "1"
    volume = {"name": "shared", "persistentVolumeClaim": {"claimName": SHARED_CLAIM}}
    pod = idle_pod(plan, resources, volume, user)
    if plan.lab.queue:
        _add_notifier(pod, plan, user)
    made = workload("Deployment", FILES_POD, pod, FIRST_START_S, strategy={"type": "Recreate"})
    # A pod keeps the mount that it started with, so new options need a new pod.
    mounted_with = {"zerolab.io/nfs-options": ",".join(NFS_OPTIONS)}
    made["spec"]["template"]["metadata"]["annotations"] = mounted_with
    return made


def _add_notifier(pod: Manifest, plan: Plan, user: str) -> None:
    """Bash waits for news, since Python would hold its memory for each member all the time."""
    [container] = pod["containers"]
    variables = {
        **plan.runtime.variables,
        "NOTIFIER": Path(__file__).with_name("notifier.py").read_text("utf-8"),
        "PYTHON": f"{runtime.ENVIRONMENTS_IN_POD}/{plan.runtime.environment}/bin/python",
        "NEWS": f"{SHARED}/{RECORDS}/news/{user}.jsonl",
        "SETTINGS": NOTIFY_SETTINGS,
    }
    known = {each["name"]: each["value"] for each in container["env"] or ()}
    container["env"] = environment(known | variables)
    is_due = "[[ -s $SETTINGS && $NEWS -nt $SETTINGS.told ]]"
    send = '"$PYTHON" -c "$NOTIFIER" || sleep 60'
    container["command"] = ["bash", "-c", f"while sleep 5; do if {is_due}; then {send}; fi; done"]
    claim = {"claimName": ENVIRONMENTS_CLAIM, "readOnly": True}
    pod["volumes"].append({"name": "environments", "persistentVolumeClaim": claim})
    container["volumeMounts"].append(
        {"name": "environments", "mountPath": runtime.ENVIRONMENTS_IN_POD, "readOnly": True}
    )


def declare_secrets(
    parent: pulumi.ComponentResource,
    namespace: Namespace,
    stack: pulumi.Config,
    names: Iterable[str],
) -> None:
    """Those of the stack's secrets with these names that are set."""
    secrets: dict[str, dict[str, pulumi.Output[str]]] = {}
    for name in names:
        if (value := stack.get_secret(name)) is not None:
            secret, key = LAB_SECRETS[name]
            secrets.setdefault(secret, {})[key] = value.apply(_encoded)
    for secret, data in secrets.items():
        body = manifest("v1", "Secret", secret, data=data)
        declare(parent, body, namespace, additional_secret_outputs=["data"])


def _encoded(secret: str) -> str:
    return base64.b64encode(secret.strip().encode()).decode()

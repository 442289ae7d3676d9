"""What jobs need in place: the environment on each node, the file pod and the Secrets."""

import base64

import pulumi

from zerolab.components.cluster.manifests import (
    UNPRIVILEGED,
    Namespace,
    declare,
    manifest,
    workload,
)
from zerolab.components.tenancy.training_space import NFS_OPTIONS, TrainingSpace
from zerolab.lab.stack import SHARED
from zerolab.plan.cluster import runtime
from zerolab.plan.cluster.resources import FILES, GPU
from zerolab.plan.planner import Plan
from zerolab.plan.published import (
    FILES_POD,
    HF_TOKEN_SECRET,
    NODE_POD,
    SHARED_CLAIM,
    TRACKERS_SECRET,
)
from zerolab.training.contract import trackers

_INSTALLER = "environment-installer"
# The first pull of the image and the first install fetch over 10 GB together.
_FIRST_START_S = 3600
# For each Secret, its keys and the stack's secrets that they hold.
_SECRETS = {
    HF_TOKEN_SECRET: {"token": "hf_token"},
    TRACKERS_SECRET: {name: name for name in trackers.SECRETS},
}


class TrainingRuntime(pulumi.ComponentResource):
    def __init__(
        self,
        name: str,
        plan: Plan,
        nfs_server: str,
        system: Namespace,
        space: TrainingSpace,
        secrets: pulumi.Config,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("zerolab:index:TrainingRuntime", name, None, opts)
        files = {
            file.name: file.read_text("utf-8")
            for file in (runtime.ENVIRONMENT_INSTALLER, runtime.ENVIRONMENT_LOCK)
        }
        installer = declare(self, manifest("v1", "ConfigMap", _INSTALLER, data=files), system)
        nodes = workload("DaemonSet", NODE_POD, _node_pod(plan, nfs_server), _FIRST_START_S)
        declare(self, nodes, system, depends_on=[installer])

        volume = {"name": "shared", "persistentVolumeClaim": {"claimName": SHARED_CLAIM}}
        pod = _idle_pod(plan, FILES.as_container(), volume)
        file_pod = workload(
            "Deployment", FILES_POD, pod, _FIRST_START_S, strategy={"type": "Recreate"}
        )
        # A pod keeps the mount that it started with, so new options need a new pod.
        mounted_with = {"zerolab.io/nfs-options": ",".join(NFS_OPTIONS)}
        file_pod["spec"]["template"]["metadata"]["annotations"] = mounted_with
        declare(self, file_pod, space.namespace, depends_on=[space])

        for secret, keys in _SECRETS.items():
            given = {key: secrets.get_secret(own) for key, own in keys.items()}
            if data := {
                k: value.apply(_encoded) for k, value in given.items() if value is not None
            }:
                body = manifest("v1", "Secret", secret, data=data)
                declare(self, body, space.namespace, additional_secret_outputs=["data"])
        self.register_outputs({})


def _encoded(secret: str) -> str:
    return base64.b64encode(secret.strip().encode()).decode()


def _env(variables: dict[str, str]) -> list[dict[str, str]] | None:
    return [{"name": name, "value": value} for name, value in variables.items() if value] or None


def _idle_pod(plan: Plan, resources: object, shared: object) -> dict[str, object]:
    """A pod that waits, with /shared mounted, for commands to be run in it."""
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
                # `train` asks here whether pods reach the hub.
                "env": _env({"HTTPS_PROXY": plan.network.proxy, "NO_PROXY": plan.network.no_proxy}),
                "resources": resources,
                "securityContext": UNPRIVILEGED,
                "volumeMounts": [{"name": "shared", "mountPath": SHARED}],
            }
        ],
        "volumes": [shared],
    }


def _node_pod(plan: Plan, nfs_server: str) -> dict[str, object]:
    """Installs the environment, then stays so that `zerolab verify` can look from each node."""
    resources = {"requests": {"cpu": "10m", "memory": "32Mi"}}
    shared = {"name": "shared", "nfs": {"server": nfs_server, "path": plan.storage.path}}
    environments = {"path": runtime.ENVIRONMENTS_ON_NODE, "type": "DirectoryOrCreate"}
    install = {
        "name": "install",
        "image": plan.runtime.image,
        "command": [
            "bash",
            f"/opt/installer/{runtime.ENVIRONMENT_INSTALLER.name}",
            f"/opt/installer/{runtime.ENVIRONMENT_LOCK.name}",
            f"{runtime.ENVIRONMENTS_IN_POD}/{plan.runtime.environment}",
        ],
        "env": _env(
            {"UV_NO_CACHE": "1", **plan.runtime.variables, "PRIVATE_CA": plan.network.private_ca}
        ),
        "resources": resources,
        "securityContext": {"runAsUser": 0},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": "installer", "mountPath": "/opt/installer"},
            {"name": "environments", "mountPath": runtime.ENVIRONMENTS_IN_POD},
        ],
    }
    return {
        **_idle_pod(plan, resources, shared),
        "initContainers": [install],
        "volumes": [
            shared,
            {"name": "installer", "configMap": {"name": _INSTALLER}},
            {"name": "environments", "hostPath": environments},
        ],
    }

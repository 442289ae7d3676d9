"""What jobs need in place: each node's environment, the file pod, the Secrets, the model cache."""

import json
from pathlib import Path

import pulumi

from zerolab.components.cluster.manifests import Namespace, declare, manifest, workload
from zerolab.components.tenancy.file_pods import (
    FIRST_START_S,
    declare_secrets,
    environment,
    file_pod,
    idle_pod,
    whole_export,
)
from zerolab.components.tenancy.training_space import TrainingSpace
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import SHARED
from zerolab.plan.cluster import runtime
from zerolab.plan.planner import Plan
from zerolab.plan.published import APP_LABEL, LAB_SECRETS, MODEL_CACHE, MODEL_CACHE_PORT, NODE_POD
from zerolab.plan.spaces import MODELS
from zerolab.training.model import download

_INSTALLER = "environment-installer"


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
        nodes = workload("DaemonSet", NODE_POD, _node_pod(plan, nfs_server), FIRST_START_S)
        installed = declare(self, nodes, system, depends_on=[installer])
        declare(self, file_pod(plan, ADMINISTRATOR), space.namespace, depends_on=[space])
        declare_secrets(self, space.namespace, secrets, LAB_SECRETS)
        if plan.lab.users:
            pod, strategy = _model_cache_pod(plan, nfs_server), {"type": "Recreate"}
            cache = workload("Deployment", MODEL_CACHE, pod, FIRST_START_S, strategy=strategy)
            running = declare(self, cache, system, depends_on=[installed])
            service = {"selector": {APP_LABEL: MODEL_CACHE}, "ports": [{"port": MODEL_CACHE_PORT}]}
            declare(
                self,
                manifest("v1", "Service", MODEL_CACHE, spec=service),
                system,
                depends_on=[running],
            )
        self.register_outputs({})


def _model_cache_pod(plan: Plan, nfs_server: str) -> dict[str, object]:
    resources = {"requests": {"cpu": "5m", "memory": "32Mi"}, "limits": {"memory": "2Gi"}}
    pod = idle_pod(plan, resources, whole_export(plan, nfs_server))
    [container] = pod["containers"]
    container["name"] = MODEL_CACHE
    container["command"] = [
        f"{runtime.ENVIRONMENTS_IN_POD}/{plan.runtime.environment}/bin/python",
        *("-u", "-c", Path(__file__).with_name("model_cache.py").read_text("utf-8")),
        *(f"{SHARED}/{MODELS}", str(MODEL_CACHE_PORT)),
        json.dumps([download.SMALL_FILES, download.WEIGHTS]),
    ]
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    container["env"] = environment({"HOME": "/tmp", **quiet, **plan.runtime.variables})
    mount = {"name": "environments", "mountPath": runtime.ENVIRONMENTS_IN_POD, "readOnly": True}
    container["volumeMounts"].append(mount)
    pod["volumes"].append(
        {"name": "environments", "hostPath": {"path": runtime.ENVIRONMENTS_ON_NODE}}
    )
    return pod


def _node_pod(plan: Plan, nfs_server: str) -> dict[str, object]:
    """Installs the environment, then stays so that `zerolab verify` can look from each node."""
    resources = {"requests": {"cpu": "10m", "memory": "32Mi"}}
    shared = whole_export(plan, nfs_server)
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
        "env": environment(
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
        **idle_pod(plan, resources, shared),
        "initContainers": [install],
        "volumes": [
            shared,
            {"name": "installer", "configMap": {"name": _INSTALLER}},
            {"name": "environments", "hostPath": environments},
        ],
    }

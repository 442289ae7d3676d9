"""What every pod that runs torch has: the environment, a home, and its GPUs' settings."""

from collections.abc import Mapping
from typing import Any

from zerolab.plan.cluster.resources import GPU, Resources
from zerolab.plan.cluster.runtime import ENVIRONMENTS_IN_POD, POD_GROUP, POD_USER, Runtime
from zerolab.plan.published import ENVIRONMENTS_CLAIM

Manifest = dict[str, Any]

HOME = "/home/zerolab"
_IMAGE_PATH = "/usr/local/nvidia/bin:/usr/local/cuda/bin:/usr/local/bin:/usr/sbin:/usr/bin:/bin"


def training_pod(
    runtime: Runtime, size: Resources, variables: Mapping[str, str], own_image: str | None = None
) -> Manifest:
    """A pod's spec, with one container. `own_image` brings its own Python and packages."""
    path = {"PATH": f"{ENVIRONMENTS_IN_POD}/{runtime.environment}/bin:{_IMAGE_PATH}"}
    variables = {
        **runtime.variables,
        # NVIDIA's images ask for every GPU, and a cluster that is not ours may grant that.
        **(runtime.gpu_variables if size.gpus else {"NVIDIA_VISIBLE_DEVICES": "void"}),
        # Such an image may not know the pods' user, whose name torch asks for.
        **({"USER": "zerolab"} if own_image else path),
        "HOME": HOME,
        **variables,
    }
    resources = size.as_container()
    container = {
        "name": "ray",
        "image": own_image or runtime.image,
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "resources": resources,
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["NET_RAW"]},
        },
        "volumeMounts": [],
    }
    spec = {
        "automountServiceAccountToken": False,
        "securityContext": {"runAsUser": POD_USER, "runAsGroup": POD_GROUP},
        "terminationGracePeriodSeconds": 5,
        "tolerations": [{"key": GPU, "operator": "Exists"}],
        "containers": [container],
        "volumes": [],
    }
    if size.gpus and runtime.rdma_resource:
        for amounts in resources.values():
            amounts[runtime.rdma_resource] = "1"
    if size.gpus and runtime.gpu_class:
        spec["runtimeClassName"] = runtime.gpu_class
    environments = {"persistentVolumeClaim": {"claimName": ENVIRONMENTS_CLAIM, "readOnly": True}}
    mount(spec, "environments", environments, ENVIRONMENTS_IN_POD, readOnly=True)
    mount(spec, "home", {"emptyDir": {}}, HOME)
    # NCCL passes data between a pod's ranks here, and a container's own has only 64 MB.
    memory = {"medium": "Memory", "sizeLimit": size.as_container()["limits"]["memory"]}
    mount(spec, "shared-mem", {"emptyDir": memory}, "/dev/shm")
    return spec


def mount(spec: Manifest, name: str, source: Manifest, path: str, **how: object) -> None:
    if all(volume["name"] != name for volume in spec["volumes"]):
        spec["volumes"].append({"name": name, **source})
    spec["containers"][0]["volumeMounts"].append({"name": name, "mountPath": path, **how})

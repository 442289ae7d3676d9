"""GPUs in Kubernetes: the RuntimeClass, NVIDIA's device plugin and the DCGM exporter."""

import pulumi

from zerolab import versions
from zerolab.components.cluster.manifests import Manifest, Namespace, declare, manifest, workload
from zerolab.plan.cluster.gpus import RUNTIME_CLASS
from zerolab.plan.published import APP_LABEL, DEVICE_PLUGIN, GPU_NODE_LABEL

_EXPORTER = "dcgm-exporter"
_METRICS = {"name": "metrics", "port": 9400}


class Gpus(pulumi.ComponentResource):
    """Pulumi waits for none of it here. `TrainingNodes` does, for each node's GPUs."""

    def __init__(
        self, name: str, namespace: Namespace, opts: pulumi.ResourceOptions | None = None
    ) -> None:
        super().__init__("zerolab:index:Gpus", name, None, opts)
        runtime = manifest("node.k8s.io/v1", "RuntimeClass", RUNTIME_CLASS, handler=RUNTIME_CLASS)
        runtime_class = declare(self, runtime)
        plugin = _daemon_set(
            DEVICE_PLUGIN,
            "/var/lib/kubelet/device-plugins",
            {
                # As mounts of the host, which pods in ai-training cannot ask for themselves.
                "DEVICE_LIST_STRATEGY": "volume-mounts",
                # Or `systemctl daemon-reload` cuts running pods off from their GPUs.
                "PASS_DEVICE_SPECS": "true",
            },
            image=versions.DEVICE_PLUGIN_IMAGE,
            resources={"requests": {"cpu": "10m", "memory": "64Mi"}},
        )
        plugin["spec"]["template"]["spec"]["priorityClassName"] = "system-node-critical"
        exporter = _daemon_set(
            _EXPORTER,
            "/var/lib/kubelet/pod-resources",
            {"DCGM_EXPORTER_LISTEN": f":{_METRICS['port']}", "DCGM_EXPORTER_KUBERNETES": "true"},
            image=versions.DCGM_IMAGE,
            ports=[{"name": _METRICS["name"], "containerPort": _METRICS["port"]}],
            resources={"requests": {"cpu": "50m", "memory": "128Mi"}, "limits": {"memory": "1Gi"}},
        )
        spec = {"clusterIP": "None", "selector": {APP_LABEL: _EXPORTER}, "ports": [_METRICS]}
        for body in plugin, exporter, manifest("v1", "Service", _EXPORTER, spec=spec):
            body["metadata"]["annotations"] = {"pulumi.com/skipAwait": "true"}
            declare(self, body, namespace, depends_on=[runtime_class])
        self.register_outputs({})


def _daemon_set(name: str, folder: str, variables: dict[str, str], **container: object) -> Manifest:
    """On GPU nodes only, with every GPU and one of kubelet's folders in sight."""
    variables = {"NVIDIA_VISIBLE_DEVICES": "all", **variables}
    pod = {
        "runtimeClassName": RUNTIME_CLASS,
        "nodeSelector": {GPU_NODE_LABEL: "true"},
        "tolerations": [{"operator": "Exists"}],
        "automountServiceAccountToken": False,
        "containers": [
            {
                "name": name,
                "env": [{"name": key, "value": value} for key, value in variables.items()],
                # The nodes honour NVIDIA_VISIBLE_DEVICES only in a container with SYS_ADMIN.
                "securityContext": {
                    "runAsUser": 0,
                    "capabilities": {"drop": ["ALL"], "add": ["SYS_ADMIN"]},
                },
                "volumeMounts": [{"name": "kubelet", "mountPath": folder}],
                **container,
            }
        ],
        "volumes": [{"name": "kubelet", "hostPath": {"path": folder, "type": "Directory"}}],
    }
    return workload("DaemonSet", name, pod)

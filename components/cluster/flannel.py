"""Pod networking: flannel, over VXLAN, and kube-router for NetworkPolicies."""

import json

import pulumi

from zerolab import versions
from zerolab.components.cluster import kube_router
from zerolab.components.cluster.manifests import (
    Namespace,
    declare,
    manifest,
    service_account,
    workload,
)
from zerolab.lab.schema import Network

_NAME = "flannel"
_RULES = (("", "pods", "get"), ("", "nodes", "get list watch"), ("", "nodes/status", "patch"))
_CNI = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {"type": "flannel", "delegate": {"isDefaultGateway": True, "hairpinMode": True}},
        {"type": "portmap", "capabilities": {"portMappings": True}},
    ],
}
_HOST_PATHS = {
    "run": ("/run/flannel", "DirectoryOrCreate"),
    "plugins": ("/opt/cni/bin", "DirectoryOrCreate"),
    "networks": ("/etc/cni/net.d", "DirectoryOrCreate"),
    "iptables-lock": ("/run/xtables.lock", "FileOrCreate"),
}
_FIELDS = {
    "POD_NAME": "metadata.name",
    "POD_NAMESPACE": "metadata.namespace",
    "NODE_IP": "status.hostIP",
}


class PodNetwork(pulumi.ComponentResource):
    def __init__(
        self,
        name: str,
        opts: pulumi.ResourceOptions | None = None,
        network: Network | None = None,
    ) -> None:
        super().__init__("zerolab:index:PodNetwork", name, None, opts)
        network = network or Network()
        namespace = Namespace(self, "kube-flannel", "privileged")
        files = {
            "cni.json": json.dumps(_CNI),
            "net-conf.json": json.dumps(
                {"Network": network.pod_cidr, "Backend": {"Type": "vxlan"}}
            ),
        }
        config = declare(self, manifest("v1", "ConfigMap", _NAME, data=files), namespace)
        rights = service_account(self, _NAME, namespace, _RULES)
        declare(self, workload("DaemonSet", _NAME, _pod()), namespace, depends_on=[config, *rights])
        rights = service_account(self, kube_router.NAME, namespace, kube_router.RULES)
        policies = workload("DaemonSet", kube_router.NAME, kube_router.pod(network))
        declare(self, policies, namespace, depends_on=rights)
        self.register_outputs({})


def _pod() -> dict[str, object]:
    mounts = [{"name": name, "mountPath": path} for name, (path, _) in _HOST_PATHS.items()]
    mounts.append({"name": "config", "mountPath": "/etc/kube-flannel"})

    def copy(name: str, image: str, source: str, target: str) -> dict[str, object]:
        command = ["cp", "-f", source, target]
        return {"name": name, "image": image, "command": command, "volumeMounts": mounts}

    return {
        "serviceAccountName": _NAME,
        "hostNetwork": True,
        "priorityClassName": "system-node-critical",
        "tolerations": [{"operator": "Exists"}],
        "initContainers": [
            copy("plugin", versions.FLANNEL_CNI_IMAGE, "/flannel", "/opt/cni/bin/flannel"),
            copy(
                "network",
                versions.FLANNEL_IMAGE,
                "/etc/kube-flannel/cni.json",
                "/etc/cni/net.d/10-flannel.conflist",
            ),
        ],
        "containers": [
            {
                "name": _NAME,
                "image": versions.FLANNEL_IMAGE,
                "command": ["/opt/bin/flanneld", "--kube-subnet-mgr", "--ip-masq"],
                "args": ["--iface=$(NODE_IP)", "--healthz-port=8081"],
                "env": [
                    {"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}}
                    for name, field in _FIELDS.items()
                ],
                "readinessProbe": {
                    "httpGet": {"path": "/readyz", "port": 8081},
                    "periodSeconds": 2,
                },
                "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}},
                "securityContext": {"capabilities": {"add": ["NET_ADMIN", "NET_RAW"]}},
                "volumeMounts": mounts,
            }
        ],
        "volumes": [
            {"name": "config", "configMap": {"name": _NAME}},
            *(
                {"name": name, "hostPath": {"path": path, "type": kind}}
                for name, (path, kind) in _HOST_PATHS.items()
            ),
        ],
    }

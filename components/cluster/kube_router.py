"""kube-router, only to enforce NetworkPolicies, which flannel ignores.

Every lab has it, members or not: its rules would stay on the nodes if it were taken away.
"""

from zerolab import versions
from zerolab.lab.schema import Network

NAME = "kube-router"
RULES = (
    ("", "namespaces nodes pods services", "get list watch"),
    ("discovery.k8s.io", "endpointslices", "get list watch"),
    ("networking.k8s.io", "networkpolicies", "get list watch"),
)
_HEALTH_PORT = 20244


def pod(network: Network) -> dict[str, object]:
    options = {
        **dict.fromkeys(("run-router", "run-service-proxy", "enable-cni"), "false"),
        "run-firewall": "true",
        # Without netpol-default-deny, which takes flannel's own address for a pod without rules,
        # and so keeps a node, and the API server, from the pods of all others.
        "service-cluster-ip-range": network.service_cidr,
        "health-addr": "127.0.0.1",
    }
    node = {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    health = {"host": "127.0.0.1", "path": "/healthz", "port": _HEALTH_PORT}
    lock = {"path": "/run/xtables.lock", "type": "FileOrCreate"}
    return {
        "serviceAccountName": NAME,
        "hostNetwork": True,
        "priorityClassName": "system-node-critical",
        "tolerations": [{"operator": "Exists"}],
        "containers": [
            {
                "name": NAME,
                "image": versions.KUBE_ROUTER_IMAGE,
                "command": ["/usr/local/bin/kube-router"],
                "args": [f"--{name}={value}" for name, value in options.items()],
                "env": [node],
                "readinessProbe": {"httpGet": health, "periodSeconds": 5, "timeoutSeconds": 5},
                "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}},
                "securityContext": {"privileged": True},
                "volumeMounts": [
                    {"name": "iptables-lock", "mountPath": lock["path"]},
                    {"name": "modules", "mountPath": "/lib/modules", "readOnly": True},
                ],
            }
        ],
        "volumes": [
            {"name": "iptables-lock", "hostPath": lock},
            {"name": "modules", "hostPath": {"path": "/lib/modules", "type": "DirectoryOrCreate"}},
        ],
    }

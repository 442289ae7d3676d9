"""Who may connect to the pods of a namespace in which jobs run."""

from ipaddress import ip_network

from zerolab.components.cluster.manifests import Manifest, manifest
from zerolab.plan.planner import Plan
from zerolab.plan.published import SYSTEM_NAMESPACE


def network_policy(plan: Plan) -> Manifest:
    system = {"matchLabels": {"kubernetes.io/metadata.name": SYSTEM_NAMESPACE}}
    # The API server scrapes for Prometheus. Ours does so from flannel's address on the first node.
    first = f"{ip_network(plan.lab.network.pod_cidr).network_address}/32"
    scraper = {"cidr": "0.0.0.0/0" if plan.source == "kubeconfig" else first}
    ingress = [
        {"from": [{"podSelector": {}}, {"namespaceSelector": system}]},
        {"ports": [{"port": "serve", "protocol": "TCP"}]},  # a model server's gate asks for its key
        {"from": [{"ipBlock": scraper}], "ports": [{"port": "metrics", "protocol": "TCP"}]},
    ]
    spec = {"podSelector": {}, "policyTypes": ["Ingress"], "ingress": ingress}
    return manifest("networking.k8s.io/v1", "NetworkPolicy", "own-pods-only", spec=spec)

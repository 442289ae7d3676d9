"""Who may connect to the pods of a namespace in which jobs run, and where those may connect."""

from ipaddress import ip_network

from zerolab.components.cluster.manifests import Manifest, manifest
from zerolab.plan.planner import Plan
from zerolab.plan.published import SYSTEM_NAMESPACE
from zerolab.plan.spaces import JOBS_LABEL

_GATE = {"port": "serve", "protocol": "TCP"}  # it asks for the model server's key


def network_policy(plan: Plan, is_member: bool) -> Manifest:
    system = {"matchLabels": {"kubernetes.io/metadata.name": SYSTEM_NAMESPACE}}
    # The API server scrapes for Prometheus. Ours does so from flannel's address on the first node.
    first = f"{ip_network(plan.lab.network.pod_cidr).network_address}/32"
    scraper = {"cidr": "0.0.0.0/0" if plan.source == "kubeconfig" else first}
    ingress = [
        {"from": [{"podSelector": {}}, {"namespaceSelector": system}]},
        {"ports": [_GATE]},
        {"from": [{"ipBlock": scraper}], "ports": [{"port": "metrics", "protocol": "TCP"}]},
    ]
    spec = {"podSelector": {}, "policyTypes": ["Ingress"], "ingress": ingress}
    if is_member and plan.source != "kubeconfig":
        spec |= {"policyTypes": ["Ingress", "Egress"], "egress": _egress(plan)}
    return manifest("networking.k8s.io/v1", "NetworkPolicy", "own-pods-only", spec=spec)


def _egress(plan: Plan) -> list[Manifest]:
    """A new pod has no rules until kube-router has heard of it, so the sender is held back too."""
    without_jobs = {"matchExpressions": [{"key": JOBS_LABEL, "operator": "DoesNotExist"}]}
    outside = {"cidr": "0.0.0.0/0", "except": [plan.lab.network.pod_cidr]}
    return [
        {"to": [{"podSelector": {}}, {"namespaceSelector": without_jobs}, {"ipBlock": outside}]},
        {"to": [{"namespaceSelector": {}}], "ports": [_GATE]},
    ]

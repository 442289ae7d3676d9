"""Kubernetes, by kubeadm over SSH."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import pulumi

from zerolab import versions
from zerolab.components.node_step import Machine, NodeStep
from zerolab.plan.nodes import POD_SUBNET, SERVICE_SUBNET
from zerolab.plan.planner import Plan

# A name and not an address, so that more control planes can come later without a rebuild.
API_NAME = "api.zerolab.internal"
_KUBEADM = "kubeadm.k8s.io/v1beta4"


class Cluster(pulumi.ComponentResource):
    kubeconfig: pulumi.Output[str]
    """The administrator's. A secret."""
    identifier: str

    def __init__(
        self,
        name: str,
        plan: Plan,
        machines: Mapping[str, Machine],
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("zerolab:index:Cluster", name, None, opts)
        members = [node for node in plan.nodes.values() if node.role != "storage"]
        leader = next(node for node in members if node.role == "control-plane")
        control = machines[leader.name]

        def after(*steps: NodeStep) -> pulumi.ResourceOptions:
            return pulumi.ResourceOptions(parent=self, depends_on=steps)

        base = {
            "VERSION": versions.KUBERNETES,
            "API_NAME": API_NAME,
            "API_ADDRESS": control.address,
        }
        prepared = {
            node.name: NodeStep(
                f"{name}-prepare-{node.name}", machines[node.name], "prepare-node.sh", base, after()
            )
            for node in members
        }
        init = NodeStep(
            f"{name}-init",
            control,
            "init-cluster.sh",
            {"CONFIG": init_config(control), "TRAINING": json.dumps(leader.training)},
            after(prepared[leader.name]),
        )
        for node in members:
            if node is not leader:
                NodeStep(
                    f"{name}-join-{node.name}",
                    machines[node.name],
                    "join-cluster.sh",
                    {"CONFIG": join_config(machines[node.name])},
                    after(prepared[node.name], init),
                    helper=(control, "admit-node.sh"),
                )
        # A step of its own: while it awaits an update, a preview cannot see into the cluster.
        self.kubeconfig = NodeStep(
            f"{name}-kubeconfig",
            control,
            "read-kubeconfig.sh",
            {"SERVER": control.api_url},
            after(init),
        ).output
        self.identifier = control.address
        self.register_outputs({"kubeconfig": self.kubeconfig})


def _registration(machine: Machine) -> dict[str, Any]:
    return {
        "name": machine.name,
        "criSocket": "unix:///run/containerd/containerd.sock",
        "kubeletExtraArgs": [{"name": "node-ip", "value": machine.address}],
    }


def init_config(control: Machine) -> str:
    documents = [
        {
            "apiVersion": _KUBEADM,
            "kind": "InitConfiguration",
            "bootstrapTokens": [{"ttl": "15m"}],  # each join gets its own
            "localAPIEndpoint": {"advertiseAddress": control.address},
            "nodeRegistration": _registration(control),
        },
        {
            "apiVersion": _KUBEADM,
            "kind": "ClusterConfiguration",
            # Without a version, kubeadm asks the internet for the newest.
            "kubernetesVersion": f"v{versions.KUBERNETES}",
            "controlPlaneEndpoint": f"{API_NAME}:6443",
            "apiServer": {"certSANs": [urlsplit(control.api_url).hostname]},
            "networking": {"podSubnet": POD_SUBNET, "serviceSubnet": SERVICE_SUBNET},
        },
        {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": "systemd",
            "failSwapOn": False,  # pods get no swap either way, so the machine may keep its own
        },
        {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "conntrack": {"maxPerCore": 0},  # leaves the kernel's own limits alone
        },
    ]
    return "\n---\n".join(json.dumps(document, indent=1) for document in documents)


def join_config(machine: Machine) -> str:
    return json.dumps(
        {
            "apiVersion": _KUBEADM,
            "kind": "JoinConfiguration",
            "nodeRegistration": _registration(machine),
            # Written by join-cluster.sh, with the cluster's CA and a short-lived token.
            "discovery": {"file": {"kubeConfigPath": "discovery.conf"}},
        },
        indent=1,
    )

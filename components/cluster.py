"""Kubernetes, by kubeadm over SSH."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import pulumi

from zerolab import versions
from zerolab.components.node_step import Machine, NodeStep
from zerolab.components.tunnel import through_jump_host
from zerolab.lab.schema import Network
from zerolab.plan.gpus import RUNTIME_CLASS
from zerolab.plan.network import API_NAME
from zerolab.plan.nodes import NodePlan, control_plane
from zerolab.plan.planner import Plan

_KUBEADM = "kubeadm.k8s.io/v1beta4"
# Certificates last a year. Any `pulumi up` leaves them at least RENEW - LOOK days.
_LOOK_EVERY_DAYS = 90
_RENEW_BELOW_DAYS = 300
_REBUILD = (
    "cannot change from {old} to {new} in a cluster that exists. Restore it, or rebuild the "
    "cluster: `pulumi destroy --exclude-protected` keeps /shared"
)
_FIXED = {
    "NODE": f"the control plane {_REBUILD}",
    "ADDRESS": f"the control plane's address {_REBUILD}",
    "VERSION": f"the Kubernetes version, which comes with the release of zerolab, {_REBUILD}",
    "POD_CIDR": f"network.pod_cidr {_REBUILD}",
    "SERVICE_CIDR": f"network.service_cidr {_REBUILD}",
}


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
        leader = control_plane(plan.nodes)
        control = machines[leader.name]

        network = plan.lab.network
        self._prefix = name
        prepared = self._prepare(members, machines, control, plan.driver)
        config = init_config(control, network)
        init = NodeStep(
            f"{name}-init",
            control,
            "init-cluster.sh",
            {
                "CONFIG": config,
                "TRAINING": json.dumps(leader.training),
                "ADDRESS": control.address,
                "VERSION": versions.KUBERNETES,
                "POD_CIDR": network.pod_cidr,
                "SERVICE_CIDR": network.service_cidr,
                # After the reboot for a new driver, this step waits for the API server.
                "DRIVER": plan.driver if leader.card else "",
            },
            self._after(prepared[leader.name]),
            fixed=_FIXED,
        )
        # A step of its own: while it awaits an update, a preview cannot see into the cluster.
        access = NodeStep(
            f"{name}-kubeconfig",
            control,
            "read-kubeconfig.sh",
            {"SERVER": control.api_url, "CONFIG": config, "RENEW_DAYS": str(_RENEW_BELOW_DAYS)},
            self._after(init),
            repeat_s=_LOOK_EVERY_DAYS * 86400,
        )
        for node in members:
            if node is not leader:
                machine = machines[node.name]
                NodeStep(
                    f"{name}-join-{node.name}",
                    machine,
                    "join-cluster.sh",
                    {"CONFIG": join_config(machine), "MACHINE_ID": machine.machine_id},
                    self._after(prepared[node.name], access),
                    helper=(control, "admit-node.sh"),
                )
        self.kubeconfig = access.output
        if jump_host := network.jump_host:
            self.kubeconfig = access.output.apply(
                lambda text: through_jump_host(text, jump_host, control.address)
            )
        self.identifier = control.address
        self.register_outputs({"kubeconfig": self.kubeconfig})

    def _after(self, *steps: NodeStep) -> pulumi.ResourceOptions:
        return pulumi.ResourceOptions(parent=self, depends_on=steps)

    def _prepare(
        self, nodes: list[NodePlan], machines: Mapping[str, Machine], control: Machine, driver: str
    ) -> dict[str, NodeStep]:
        prepared = {}
        # Node by node, so that a driver which does not work stops at the first.
        previous: list[NodeStep] = []
        for node in nodes:
            if node.card:
                step = NodeStep(
                    f"{self._prefix}-nvidia-{node.name}",
                    machines[node.name],
                    "install-nvidia.sh",
                    {
                        "DRIVER": driver,
                        "FLAVOUR": "-open" if node.card.since_turing else "",
                        "TOOLKIT": versions.NVIDIA_TOOLKIT,
                        "GPUS": str(node.room.gpus),
                    },
                    self._after(*previous),
                    notices={"DRIVER": f"{node.name} may be rebooted, for driver {{new}}"},
                )
                previous = [step]
            prepared[node.name] = NodeStep(
                f"{self._prefix}-prepare-{node.name}",
                machines[node.name],
                "prepare-node.sh",
                {
                    "VERSION": versions.KUBERNETES,
                    "API_NAME": API_NAME,
                    "API_ADDRESS": control.address,
                    "GPU_RUNTIME": RUNTIME_CLASS if node.card else "",
                },
                self._after(*previous if node.card else ()),
            )
        return prepared


def _registration(machine: Machine) -> dict[str, Any]:
    return {
        "name": machine.name,
        "criSocket": "unix:///run/containerd/containerd.sock",
        "kubeletExtraArgs": [{"name": "node-ip", "value": machine.address}],
    }


def init_config(control: Machine, network: Network) -> str:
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
            "networking": {"podSubnet": network.pod_cidr, "serviceSubnet": network.service_cidr},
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

"""Kubernetes, by kubeadm over SSH."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import pulumi

from zerolab import versions
from zerolab.components.draining import ResumeAfterRestarts
from zerolab.components.machines.hosts import Machines
from zerolab.components.node_step import Machine, NodeStep
from zerolab.components.remote.tunnel import through_jump_host
from zerolab.lab.schema import Network
from zerolab.plan.cluster.gpus import RUNTIME_CLASS
from zerolab.plan.cluster.kubernetes import minor_of
from zerolab.plan.cluster.network import API_NAME
from zerolab.plan.cluster.nodes import NodePlan, control_plane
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
    "POD_CIDR": f"network.pod_cidr {_REBUILD}",
    "SERVICE_CIDR": f"network.service_cidr {_REBUILD}",
}
_KUBELET_SETTINGS = {
    # On cgroup v2, one rank that runs out of memory would take its whole container along.
    "singleProcessOOMKill": True,
    "failCgroupV1": False,
}
_KUBELET_LINES = "\n".join(f"{key}: {json.dumps(on)}" for key, on in _KUBELET_SETTINGS.items())
# One key signs the repositories of all versions, and only supported ones get its later expiry.
_KEY_URL = f"https://pkgs.k8s.io/core:/stable:/v{minor_of(versions.KUBERNETES)}/deb/Release.key"
_UPGRADE = (
    "Kubernetes will be upgraded from {old} to {new}: a snapshot of etcd, the control plane, and "
    "then each node in turn, which is drained first"
)


class Cluster(pulumi.ComponentResource):
    kubeconfig: pulumi.Output[str]
    """The administrator's. A secret."""
    identifier: str
    version: pulumi.Output[str]

    def __init__(
        self,
        name: str,
        plan: Plan,
        lab_machines: Machines,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("zerolab:index:Cluster", name, None, opts)
        members = [node for node in plan.nodes.values() if node.role != "storage"]
        leader, machines = control_plane(plan.nodes), lab_machines.by_name
        control = machines[leader.name]

        assert plan.kubernetes
        network = plan.lab.network
        self._prefix, self._drains = name, lab_machines.drains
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
                "VERSION": plan.kubernetes.for_new_lab,
                "KEY_URL": _KEY_URL,
                "KUBELET_SETTINGS": _KUBELET_LINES,
                "POD_CIDR": network.pod_cidr,
                "SERVICE_CIDR": network.service_cidr,
                # After the reboot for a new driver, this step waits for the API server.
                "DRIVER": plan.driver if leader.card else "",
            },
            self._after(prepared[leader.name], *lab_machines.firewalls),
            fixed=_FIXED,
            notices={"VERSION": _UPGRADE},
            drain=self._drains.of_all("upgrade"),
            kubernetes=plan.kubernetes,
        )
        self.version = init.values.apply(lambda values: values["VERSION"])
        # A step of its own: while it awaits an update, a preview cannot see into the cluster.
        access = NodeStep(
            f"{name}-kubeconfig",
            control,
            "read-kubeconfig.sh",
            {"SERVER": control.api_url, "CONFIG": config, "RENEW_DAYS": str(_RENEW_BELOW_DAYS)},
            self._after(init),
            repeat_s=_LOOK_EVERY_DAYS * 86400,
        )
        programs: dict[str, pulumi.Input[str]] = {"VERSION": self.version, "KEY_URL": _KEY_URL}
        # One at a time, the control plane's first, so that an upgrade which fails stops there.
        previous = access
        for node in sorted(members, key=lambda node: node is not leader):
            machine, needs = machines[node.name], [previous]
            if node is not leader:
                join = NodeStep(
                    f"{name}-join-{node.name}",
                    machine,
                    "join-cluster.sh",
                    {"CONFIG": join_config(machine), "MACHINE_ID": machine.machine_id, **programs},
                    self._after(prepared[node.name], access, *lab_machines.firewalls),
                    helper=(control, "admit-node.sh"),
                )
                needs.append(join)
            previous = NodeStep(
                f"{name}-kubelet-{node.name}",
                machine,
                "update-kubelet.sh",
                {"KUBELET_SETTINGS": _KUBELET_LINES, **programs},
                self._after(*needs),
                drain=self._drains.of_node(node.name, f"kubelet.{node.name}"),
            )
        if vms := lab_machines.vms:
            ResumeAfterRestarts(f"{name}-resume", self._drains, vms.restarts, self._after(previous))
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
                    drain=self._drains.of_reboot(node.name, f"driver.{node.name}"),
                )
                previous = [step]
            prepared[node.name] = NodeStep(
                f"{self._prefix}-prepare-{node.name}",
                machines[node.name],
                "prepare-node.sh",
                {
                    "PAUSE_IMAGE": versions.PAUSE_IMAGE,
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
            # The machine fills it in, so that an upgrade does not run every step that has this.
            "kubernetesVersion": "@VERSION@",
            "controlPlaneEndpoint": f"{API_NAME}:6443",
            "apiServer": {"certSANs": [urlsplit(control.api_url).hostname]},
            "networking": {"podSubnet": network.pod_cidr, "serviceSubnet": network.service_cidr},
        },
        {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": "systemd",
            "failSwapOn": False,  # pods get no swap either way, so the machine may keep its own
            **_KUBELET_SETTINGS,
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

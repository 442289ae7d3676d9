"""The lab's machines as SSH hosts: each checked, with its host key pinned and its disks mounted."""

from collections.abc import Mapping
from dataclasses import replace

import pulumi

from zerolab.components.config import without_traceback
from zerolab.components.draining import Drains
from zerolab.components.machines.firewall import firewall_values
from zerolab.components.node_step import Machine, NodeStep
from zerolab.components.remote.tunnel import api_url
from zerolab.lab import sandbox_hosts
from zerolab.lab.stack import Stack
from zerolab.plan.cluster.nodes import control_plane
from zerolab.plan.cluster.runtime import POD_GROUP, POD_USER
from zerolab.plan.cluster.vms import SCRATCH_PATH
from zerolab.plan.planner import Plan


class Machines(pulumi.ComponentResource):
    by_name: dict[str, Machine]
    firewalls: list[NodeStep]
    drains: Drains

    def __init__(
        self,
        name: str,
        stack: Stack,
        plan: Plan,
        ssh_key: pulumi.Input[str] | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        survey = None
        # Before this, the lab's first resource, is declared.
        with without_traceback():
            found = _sandbox(stack, plan) if plan.source == "sandbox" else []
            if plan.source == "proxmox":
                # Slow to import, and no other lab needs them.
                from zerolab.components.machines.preflight import checked_survey
                from zerolab.components.machines.vms import Vms

                survey = checked_survey(stack, plan)
        super().__init__("zerolab:index:Machines", name, None, opts)
        self._prefix = name
        self.vms: Vms | None = None
        if survey:
            child = pulumi.ResourceOptions(parent=self)
            self.vms = Vms(f"{name}-vms", stack, plan, survey, ssh_key, child)
            found = self.vms.machines
        elif plan.source == "ssh":
            found = _ssh(stack, plan, ssh_key)
        control = next(m for m in found if m.name == control_plane(plan.nodes).name)
        self.drains = Drains(plan, control.connection, control.private_key, control.api_url)
        self.by_name = {}
        for machine in found:
            ready = self._configure_network(self._claim(machine, stack, plan), plan)
            self.by_name[machine.name] = self._prepare_vm(ready, plan) if self.vms else ready
        own_key = {"OWN_KEY": self.vms.public_key if self.vms else ""}
        for machine in self.by_name.values():
            self._step("access", machine, "note-access.sh", own_key)
        self.firewalls = [
            self._step("firewall", machine, "firewall.sh", values)
            for machine in self.by_name.values()
            for values in [firewall_values(plan, machine.name, found, survey)]
        ]
        self.register_outputs({})

    def _step(
        self, kind: str, machine: Machine, script: str, values: Mapping[str, pulumi.Input[str]]
    ) -> NodeStep:
        # An underscore, which no node's name has, keeps the kinds apart.
        name = f"{self._prefix}{kind and '_'}{kind}-{machine.name}"
        return NodeStep(name, machine, script, values, pulumi.ResourceOptions(parent=self))

    def _claim(self, machine: Machine, stack: Stack, plan: Plan) -> Machine:
        node = plan.nodes[machine.name]
        values = {
            "LAB": f"{pulumi.get_project()}/{stack.name}",
            "ADDRESS": machine.address,
            "CORES": str(node.cores),
            "MEMORY_MIB": str(node.memory_bytes // 2**20),
        }
        contact = self._step("", machine, "claim-machine.sh", values)
        return replace(
            machine,
            connection={**machine.connection, "host_key": contact.host_key},
            machine_id=pulumi.Output.unsecret(contact.output).apply(str.strip),
        )

    def _configure_network(self, machine: Machine, plan: Plan) -> Machine:
        values = {
            "PROXY": plan.network.proxy,
            "DIRECT": plan.network.no_proxy,
            "PRIVATE_CA": plan.network.private_ca,
            "NTP": " ".join(plan.lab.network.ntp),
        }
        if not any(values.values()):
            return machine
        step = self._step("network", machine, "configure-network.sh", values)
        return replace(machine, after=[step])

    def _prepare_vm(self, machine: Machine, plan: Plan) -> Machine:
        assert self.vms
        system, *data = plan.vms[machine.name].disks
        values: dict[str, pulumi.Input[str]] = {
            "DISK_GIB": str(system.size_gib),
            "PUBLIC_KEY": self.vms.public_key,
        }
        machine = replace(machine, after=[self._step("guest", machine, "prepare-vm.sh", values)])
        mounts = [
            self._step(
                disk.purpose,
                machine,
                "mount-disk.sh",
                {
                    "SERIAL": disk.serial,
                    "SIZE_GIB": str(disk.size_gib),
                    "FOLDER": plan.storage.path if disk.purpose == "shared" else SCRATCH_PATH,
                    "OWNER": f"{POD_USER}:{POD_GROUP}",
                },
            )
            for disk in data
        ]
        return replace(machine, after=[*machine.after, *mounts])


def _ssh(stack: Stack, plan: Plan, key: pulumi.Input[str] | None) -> list[Machine]:
    assert plan.lab.ssh
    ssh, jump_host = plan.lab.ssh, plan.lab.network.jump_host
    key_file = ssh.key_file and str(stack.local_path(ssh.key_file))
    settings = {"user": ssh.user, "port": ssh.port, "key_file": key_file, "jump_host": jump_host}
    return [
        Machine(name, address, {"host": address, **settings}, key, api_url(address, jump_host))
        for name, node in plan.nodes.items()
        if (address := node.address)
    ]


def _sandbox(stack: Stack, plan: Plan) -> list[Machine]:
    assert plan.kubernetes
    contents = plan.runtime.environment, plan.kubernetes.for_new_lab
    hosts = sandbox_hosts.running_hosts(stack, list(plan.nodes), *contents)
    key = (stack.sandbox_dir / sandbox_hosts.KEY_FILE).read_text()
    return [
        Machine(
            name,
            hosts[name].address,
            {"host": "127.0.0.1", "port": hosts[name].ssh_port, "user": sandbox_hosts.USER},
            key,
            f"https://127.0.0.1:{hosts[name].api_port}",
        )
        for name in plan.nodes
    ]

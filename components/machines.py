"""The lab's machines as SSH hosts, each checked and with its host key pinned."""

from dataclasses import replace

import pulumi

from zerolab.components.node_step import Machine, NodeStep
from zerolab.lab import sandbox_hosts
from zerolab.lab.stack import Stack
from zerolab.plan.planner import Plan


class Machines(pulumi.ComponentResource):
    by_name: dict[str, Machine]

    def __init__(
        self,
        name: str,
        stack: Stack,
        plan: Plan,
        ssh_key: pulumi.Input[str] | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("zerolab:index:Machines", name, None, opts)
        found = _sandbox(stack, plan) if plan.source == "sandbox" else _ssh(stack, plan, ssh_key)
        self.by_name = {}
        for machine in found:
            node = plan.nodes[machine.name]
            values = {
                "LAB": f"{pulumi.get_project()}/{stack.name}",
                "ADDRESS": machine.address,
                "CORES": str(node.cores),
                "MEMORY_MIB": str(node.memory_bytes // 2**20),
            }
            contact = NodeStep(
                f"{name}-{node.name}",
                machine,
                "claim-machine.sh",
                values,
                pulumi.ResourceOptions(parent=self),
            )
            pinned = {**machine.connection, "host_key": contact.host_key}
            self.by_name[node.name] = replace(machine, connection=pinned)
        self.register_outputs({})


def _ssh(stack: Stack, plan: Plan, key: pulumi.Input[str] | None) -> list[Machine]:
    assert plan.lab.ssh
    ssh = plan.lab.ssh
    key_file = ssh.key_file and str(stack.local_path(ssh.key_file))
    settings = {"user": ssh.user, "port": ssh.port, "key_file": key_file}
    return [
        Machine(name, address, {"host": address, **settings}, key, f"https://{address}:6443")
        for name, node in plan.nodes.items()
        if (address := node.address)
    ]


def _sandbox(stack: Stack, plan: Plan) -> list[Machine]:
    hosts = sandbox_hosts.running_hosts(stack, list(plan.nodes), plan.runtime.environment)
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

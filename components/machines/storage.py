"""The NFS export that pods see at /shared."""

import pulumi

from zerolab.components.machines.hosts import Machines
from zerolab.components.node_step import NodeStep
from zerolab.plan.cluster.runtime import POD_GROUP, POD_USER
from zerolab.plan.planner import Plan

_CANNOT_MOVE = (
    "/shared cannot move from {old} to {new}, since its files would stay behind. "
    "Restore it, or copy them out with `zerolab get` and destroy the lab first"
)


class SharedStorage(pulumi.ComponentResource):
    def __init__(
        self,
        name: str,
        plan: Plan,
        lab_machines: Machines,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("zerolab:index:SharedStorage", name, None, opts)
        assert plan.storage.node
        self._prefix, self._plan, self._machines = name, plan, lab_machines
        machines = lab_machines.by_name
        clients = [machines[node.name].address for node in plan.nodes.values() if node.training]
        self.export = NodeStep(
            f"{name}-export",
            machines[plan.storage.node],
            "export-storage.sh",
            {
                "FOLDER": plan.storage.path,
                "CLIENTS": " ".join(clients),
                "OWNER": str(POD_USER),
                "GROUP": str(POD_GROUP),
                "OWN_DISK": "true" if plan.vms else "",
                "ADDRESS": machines[plan.storage.node].address,
            },
            pulumi.ResourceOptions(parent=self, protect=plan.storage.protect),
            fixed={"ADDRESS": _CANNOT_MOVE},
            drain=lab_machines.drains.of_all("export"),
        )
        self.register_outputs({})

    def limit_members(self, folders: pulumi.Resource) -> None:
        """On a disk of its own. A limit of 0 is none."""
        plan = self._plan
        assert plan.storage.node
        limits = (
            f"{name}:{user.storage_bytes or 0}" for name, user in sorted(plan.lab.users.items())
        )
        NodeStep(
            f"{self._prefix}-limits",
            self._machines.by_name[plan.storage.node],
            "limit-storage.sh",
            {"FOLDER": plan.storage.path, "LIMITS": " ".join(limits)},
            pulumi.ResourceOptions(parent=self, depends_on=[folders]),
            drain=self._machines.drains.of_all("quotas"),
        )

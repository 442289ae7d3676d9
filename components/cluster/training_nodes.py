"""Waits until each node can train: with its GPUs allocatable, and the environment installed."""

from collections.abc import Mapping

import pulumi

from zerolab.components.node_step import Machine, NodeStep
from zerolab.plan import published
from zerolab.plan.cluster.nodes import control_plane
from zerolab.plan.planner import Plan


class TrainingNodes(pulumi.ComponentResource):
    """A step for each node, since Pulumi does not wait for a DaemonSet that only gains a pod."""

    def __init__(
        self,
        name: str,
        plan: Plan,
        machines: Mapping[str, Machine],
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("zerolab:index:TrainingNodes", name, None, opts)
        control = machines[control_plane(plan.nodes).name]
        for node in plan.nodes.values():
            if not node.training:
                continue
            machine = machines[node.name]
            values = {
                "NODE": node.name,
                "GPUS": str(node.room.gpus),
                "LABEL": published.GPU_NODE_LABEL,
                "MAINTENANCE": published.MAINTENANCE_PREFIX,
                "NAMESPACE": published.SYSTEM_NAMESPACE,
                "PLUGIN": f"{published.APP_LABEL}={published.DEVICE_PLUGIN}",
                "INSTALLER": f"{published.APP_LABEL}={published.NODE_POD}",
                # Unused by the script. They make it run again when the node has been away.
                "MACHINE_ID": machine.machine_id,
                "INSTANCE": machine.instance or "",  # a template's clones may share a machine id
                "NODE_BOOT": machine.boot,
                "DRIVER": plan.driver if node.card else "",
            }
            options = pulumi.ResourceOptions(parent=self)
            NodeStep(f"{name}-{node.name}", control, "await-node.sh", values, options)
        self.register_outputs({})

"""Where /shared comes from."""

from dataclasses import dataclass

from zerolab.lab.schema import Storage
from zerolab.lab.units import GIB
from zerolab.plan.cluster.nodes import NodePlan
from zerolab.plan.findings import Findings

EXPORT_PATH = "/srv/zerolab/shared"


@dataclass(frozen=True)
class StoragePlan:
    node: str | None
    """The node that serves it, or None if `server` does."""
    server: str | None
    path: str
    size_bytes: int
    protect: bool


def plan_storage(
    storage: Storage, nodes: dict[str, NodePlan], source: str, findings: Findings
) -> StoragePlan:
    size_bytes = storage.size_bytes or 500 * GIB
    by_role = {node.role: name for name, node in nodes.items()}
    if storage.nfs:
        if storage.size_bytes:
            findings.problem("storage.size", "an NFS export has its own size", "remove size or nfs")
        if "storage" in by_role:
            message = f"{by_role['storage']} is there to serve /shared"
            findings.problem("storage.nfs", message, "remove that node, or nfs")
        server, _, path = storage.nfs.partition(":")
        return StoragePlan(None, server, path, size_bytes, storage.protect)
    if source == "kubeconfig":
        findings.blocker(
            "storage.nfs",
            "a cluster that exists already has no node of ours to serve /shared",
            'add storage: {nfs: "host:/export"}',
        )
    node = by_role.get("storage") or by_role.get("control-plane")
    return StoragePlan(node, None, EXPORT_PATH, size_bytes, storage.protect)

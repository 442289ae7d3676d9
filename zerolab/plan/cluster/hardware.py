"""The machines, the storage and the quota: what runs are fitted inside."""

from dataclasses import dataclass, replace

from zerolab.lab.cards import Card
from zerolab.lab.problems import RunPath, suggest
from zerolab.lab.run_schema import Precision
from zerolab.lab.schema import Lab
from zerolab.plan.cluster.nodes import NodePlan, machine_source, plan_nodes
from zerolab.plan.cluster.quota import plan_quota
from zerolab.plan.cluster.resources import Resources
from zerolab.plan.cluster.storage import StoragePlan, plan_storage
from zerolab.plan.findings import Findings

COMPUTER = "computer"
"""The `source` of hardware that is one computer, with no cluster."""


@dataclass(frozen=True)
class Hardware:
    lab: Lab
    source: str
    all_nodes: dict[str, NodePlan]
    storage: StoragePlan
    quota: Resources | None
    is_sound: bool
    """Pods are not fitted inside machines or a quota that are wrong: it would only repeat that."""
    only: tuple[str, ...] = ()
    """The nodes that one run is kept to."""
    gpu_limit: int | None = None
    """Of the member who submits."""
    found_card: Card | None = None
    """What a submission has found in a cluster whose lab file names no cards."""

    @property
    def is_computer(self) -> bool:
        return self.source == COMPUTER

    @property
    def _allowed_gpus(self) -> int:
        return self.quota.gpus if self.quota else self.lab.quota.gpus or 0

    @property
    def gpus(self) -> int:
        allowed = min(self._allowed_gpus, self.gpu_limit or self._allowed_gpus)
        return min(allowed, sum(node.room.gpus for node in self.nodes)) if self.only else allowed

    @property
    def nodes(self) -> list[NodePlan]:
        """Those that can take a worker."""
        nodes = (node for name, node in self.all_nodes.items() if name in (self.only or [name]))
        return [node for node in nodes if (node.room.gpus if self._allowed_gpus else node.training)]

    def kept_to(self, path: RunPath, names: list[str], findings: Findings) -> "Hardware":
        takers = [node.name for node in self.nodes]
        for name in (name for name in names if name not in takers):
            fix = suggest(name, takers) if takers else "remove it"
            findings.problem(path.key("nodes"), f"{name} is not a node that takes workers", fix)
        return replace(self, only=tuple(name for name in takers if name in names))

    @property
    def shared_bytes(self) -> int | None:
        """Known only of a disk that the stack makes, or where the file gives it."""
        is_ours = self.source == "proxmox" and self.storage.node
        return self.storage.size_bytes if is_ours else self.lab.storage.size_bytes

    @property
    def precision(self) -> tuple[Precision, str]:
        """The default, and why."""
        if not self.gpus:
            return "fp32", "there is no GPU" if self.is_computer else "the lab has no GPUs"
        cards = [card for card in (*(node.card for node in self.nodes), self.found_card) if card]
        if old := [card.name for card in cards if not card.bf16]:
            return "fp16", f"{old[0]} has no bf16"
        return "bf16", "the cards have it" if cards else "taken for cards that are not named"


def plan_hardware(lab: Lab, findings: Findings) -> Hardware:
    known = len(findings.problems)
    source = machine_source(lab, findings)
    nodes = plan_nodes(lab, source, findings)
    storage = plan_storage(lab.storage, nodes, source, findings)
    quota = plan_quota(lab.quota, nodes, findings)
    return Hardware(lab, source, nodes, storage, quota, len(findings.problems) == known)

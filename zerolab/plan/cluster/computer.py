"""One computer with no cluster, as the hardware that a run is fitted inside."""

from dataclasses import dataclass

from zerolab.lab.cards import Card, weakest
from zerolab.lab.schema import Lab
from zerolab.lab.units import GIB
from zerolab.plan.cluster.hardware import COMPUTER, Hardware
from zerolab.plan.cluster.nodes import NodePlan
from zerolab.plan.cluster.resources import PER_GPU, Resources
from zerolab.plan.cluster.storage import StoragePlan

RAY_BYTES = 2 * GIB
"""What Ray and the entrypoint take beside the ranks."""
RESERVED_BYTES = RAY_BYTES + GIB
"""With the operating system."""


@dataclass(frozen=True)
class Computer:
    cores: int
    memory_bytes: int
    cards: tuple[Card, ...] = ()
    notes: tuple[str, ...] = ()
    """Why a GPU that it has is not among `cards`."""
    free_gpu_share: float = 1
    """Of the memory of the card that is fullest."""

    def __str__(self) -> str:
        names = [card.name for card in self.cards]
        gpus = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
        return f"{self.cores} cores, {self.memory_bytes / GIB:.1f} GiB of RAM, {gpus or 'no GPU'}"


def computer_with(card: Card, count: int) -> Computer:
    """One that gives each card the cores and the memory that a lab's node does by default."""
    size = PER_GPU * count
    return Computer(size.cpu_millis // 1000, size.memory_bytes + RESERVED_BYTES, (card,) * count)


def computer_hardware(computer: Computer, lab: Lab) -> Hardware:
    """`lab` has only runs."""
    free_bytes = max(0, computer.memory_bytes - RESERVED_BYTES)
    room = Resources(computer.cores * 1000, free_bytes, len(computer.cards))
    node = NodePlan(
        name=COMPUTER,
        role="worker",
        training=True,
        host=None,
        address=None,
        cores=computer.cores,
        memory_bytes=computer.memory_bytes,
        disk_bytes=0,
        card=weakest(computer.cards),
        pci=(),
        room=room,
        reason="",
    )
    storage = StoragePlan(None, None, "", 0, protect=False)
    return Hardware(lab, COMPUTER, {COMPUTER: node}, storage, room, is_sound=True)

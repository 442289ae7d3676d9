"""What one run may use of the lab, and what a setting lacks there."""

import math
from dataclasses import dataclass
from typing import Literal

from zerolab.lab.cards import Card, weakest
from zerolab.lab.run_schema import Run
from zerolab.lab.units import GIB
from zerolab.plan.cluster.hardware import Hardware
from zerolab.plan.fit import speed
from zerolab.plan.memory import Estimate
from zerolab.plan.run.pods import MEMORY, Placement, most_for_a_rank
from zerolab.training.contract.records import WorkerGroup

# The rest is the filesystem's own, and keeps the drift check from warning of a full disk.
USABLE_DISK = 0.9

Kind = Literal["gpu", "ram", "scratch", "shared"]
_NOUNS: dict[Kind, str] = {
    "gpu": "on each ",
    "ram": "of RAM for each worker",
    "scratch": "of scratch disk for each worker",
    "shared": "on /shared",
}


def gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:.1f} GiB"


@dataclass(frozen=True)
class Use:
    kind: Kind
    needed_bytes: int
    room_bytes: int
    detail: str = ""

    @property
    def is_short(self) -> bool:
        return self.needed_bytes > self.room_bytes

    def __str__(self) -> str:
        needed = f"{gib(self.needed_bytes)} {_NOUNS[self.kind]}{self.detail}"
        return f"{needed} ({gib(self.room_bytes)} available)"


@dataclass(frozen=True)
class Room:
    placement: Placement
    card: Card | None
    """The smallest that a worker may get, if the cards are named."""
    ram_bytes: int
    scratch_bytes: int | None
    """Like `ram_bytes`, for each worker. None where the stack makes no disks."""
    shared_bytes: int | None
    rates: speed.Rates
    link_gbps: float | None
    """None if all workers are on one host."""

    def rank_memory_bytes(self, estimate: Estimate) -> int:
        sizes = {group.ranks_per_pod for group in self.placement.groups}
        return max(math.ceil(estimate.pod_memory_bytes(ranks) / ranks) for ranks in sizes)

    def uses(self, estimate: Estimate) -> list[Use]:
        found: tuple[tuple[Kind, int, int | None], ...] = (
            ("gpu", estimate.gpu_required_bytes, self.card.memory_bytes if self.card else None),
            ("ram", self.rank_memory_bytes(estimate), self.ram_bytes),
            ("scratch", estimate.nvme_bytes_per_rank, self.scratch_bytes),
            ("shared", estimate.shared_bytes, self.shared_bytes),
        )
        peaks = estimate.host_peaks
        # People do not expect this peak, which the first start of a run never reaches.
        resuming = not estimate.host_floor_bytes and peaks["resuming"] == max(peaks.values())
        details = {"gpu": self.card.name if self.card else "", "ram": ", to resume" * resuming}
        return [
            Use(kind, need, room, details.get(kind, ""))
            for kind, need, room in found
            if need and room is not None
        ]


def room_for(run: Run, placement: Placement, hardware: Hardware) -> Room:
    lab, places = hardware.lab, placement.places
    cards = [node.card for node, _ in places if node.card and hardware.gpus]
    cards += filter(None, [hardware.found_card])
    scratch_bytes = None
    if hardware.source == "proxmox":
        sizes = ((lab.nodes[node.name].scratch_bytes or 0) / ranks for node, ranks in places)
        scratch_bytes = int(min(sizes) * USABLE_DISK)

    pcie = min((card.pcie_gbytes_per_s * 1e9 for card in cards), default=math.inf)
    link, link_gbps = pcie, None
    if sum(group.pods for group in placement.groups) > 1 and len(places) != 1:
        if len({node.host or node.name for node, _ in places}) != 1:
            link_gbps = lab.network.link_gbps or speed.DEFAULT_LINK_GBPS
        link = min(pcie, (link_gbps or speed.BRIDGE_GBPS) * 1e9 / 8)
    elif cards and places and lab.nvidia.p2p:
        boards = (lab.nodes[node.name].gpus for node, _ in places)
        link = speed.NVSWITCH_BYTES_PER_S if all(b and b.nvswitches for b in boards) else pcie
    flops = min((card.tflops * 1e12 for card in cards), default=speed.CORE_FLOPS)
    return Room(
        placement=placement,
        card=weakest(cards),
        ram_bytes=run.memory_per_worker_bytes or most_for_a_rank(MEMORY, placement, hardware),
        scratch_bytes=scratch_bytes,
        shared_bytes=hardware.shared_bytes and int(hardware.shared_bytes * USABLE_DISK),
        rates=speed.Rates(flops, pcie, link, max((ranks for _, ranks in places), default=1)),
        link_gbps=link_gbps,
    )


def room_on_computer(workers: int, hardware: Hardware) -> Room:
    [node] = hardware.nodes
    card = node.card
    pcie = card.pcie_gbytes_per_s * 1e9 if card else math.inf
    flops = card.tflops * 1e12 if card else speed.CORE_FLOPS
    together = WorkerGroup(pods=1, ranks_per_pod=workers)
    return Room(
        placement=Placement(workers, (together,), ((node, workers),)),
        card=card,
        ram_bytes=node.room.memory_bytes // workers,
        scratch_bytes=None,
        shared_bytes=None,
        rates=speed.Rates(flops, pcie, pcie, workers),
        link_gbps=None,
    )

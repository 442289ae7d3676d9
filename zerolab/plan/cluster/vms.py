"""Proxmox VMs: their ids, disks and devices."""

import hashlib
import math
import re
from dataclasses import dataclass
from ipaddress import IPv4Address
from typing import Literal, Self

from zerolab import versions
from zerolab.lab.schema import Image, Lab, Proxmox
from zerolab.lab.units import GIB, MIB, format_size
from zerolab.plan.cluster.nodes import NodePlan, control_plane
from zerolab.plan.cluster.storage import StoragePlan
from zerolab.plan.findings import Findings

VM_USER = "ops"
SCRATCH_PATH = "/var/lib/zerolab/scratch"

Purpose = Literal["system", "shared", "scratch"]
# Data disks are VirtIO block devices, which every guest names by their serial number.
INTERFACES: dict[Purpose, str] = {"system": "scsi0", "shared": "virtio0", "scratch": "virtio1"}

_PCI_SLOTS = 16
# Every node pulls the Ray image and installs one training environment, which take about 20Gi.
_LEAST_DISK_BYTES = 30 * GIB
_UBUNTU = Image(url=versions.UBUNTU_IMAGE_URL, sha256=versions.UBUNTU_IMAGE_SHA256)


@dataclass(frozen=True)
class Disk:
    purpose: Purpose
    datastore: str
    size_gib: int

    @property
    def interface(self) -> str:
        return INTERFACES[self.purpose]

    @property
    def serial(self) -> str:
        return f"zerolab-{self.purpose}"


@dataclass(frozen=True)
class VmPlan:
    name: str
    host: str
    vm_id: int
    address: str
    cores: int
    cpu_type: str
    """With a stock model, the firmware has too few address bits for a large card's memory."""
    memory_mib: int
    disks: tuple[Disk, ...]
    devices: tuple[str, ...]
    """PCI addresses, in the order of the VM's slots."""
    origin: Image | int
    """An image, or a template's id."""
    protect: bool

    def disk(self, purpose: Purpose) -> Disk | None:
        return next((disk for disk in self.disks if disk.purpose == purpose), None)

    def mapping(self, device: str) -> str:
        """One for each device, so that swapping a card is a change to the VM too."""
        return f"zerolab-{self.vm_id}-{device.replace(':', '-')}"


@dataclass(frozen=True)
class Label:
    """Says in a VM's notes whose it is."""

    stack: str
    control_plane: str
    """Its address, which tells labs of one name apart."""
    node: str

    def text(self, owner: str) -> str:
        """`owner` is random, and is known only to the Pulumi state that created the VM."""
        return (
            f"zerolab node {self.node} of the lab {self.stack} at {self.control_plane}, "
            f"owner {owner}. Keep this line."
        )

    @classmethod
    def read(cls, notes: str) -> Self | None:
        match = re.search(r"zerolab node (\S+) of the lab (\S+) at (\S+), owner ", notes)
        return cls(match[2], match[3], match[1]) if match else None

    def same_lab(self, other: "Label | None") -> bool:
        return other is not None and other == Label(self.stack, self.control_plane, other.node)


def labels(nodes: dict[str, NodePlan], stack: str) -> dict[str, Label]:
    control = control_plane(nodes).address
    return {name: Label(stack, str(control), name) for name in nodes}


def image_file(image: Image, label: Label, host: str) -> str:
    """Not shared, so that no lab or host deletes another's. A new image gets a new name."""
    parts = (image.url, image.sha256, label.stack, label.control_plane, host)
    return f"zerolab-{hashlib.sha256(' '.join(parts).encode()).hexdigest()[:16]}.qcow2"


def default_vm_id(address: str) -> int:
    """192.0.2.11 gets 100002011: unique on its network, and above what Proxmox hands out."""
    _, second, third, fourth = IPv4Address(address).packed
    return 100_000_000 + second * 1_000_000 + third * 1000 + fourth


def plan_vms(
    lab: Lab, nodes: dict[str, NodePlan], storage: StoragePlan, findings: Findings
) -> dict[str, VmPlan]:
    proxmox = lab.proxmox
    assert proxmox
    if proxmox.image and proxmox.template:
        findings.problem("proxmox.template", "proxmox.image is set too", "keep one")
    if proxmox.ca_file and proxmox.insecure:
        findings.problem("proxmox.insecure", "turns off what ca_file is for", "keep one")
    # Each VM waits for the one before, and Pulumi keeps whatever a protected one depends on.
    order = sorted(nodes.values(), key=lambda n: (n.name != storage.node, n.role == "worker"))
    vms = {
        node.name: _vm(lab, proxmox, node, storage, findings)
        for node in order
        if node.host and node.address
    }
    # Two ids from one address are that address's problem.
    owners = {(vm.vm_id, (lab.nodes[n].vm_id and n) or vm.address): n for n, vm in vms.items()}
    findings.no_repeats((f"nodes.{n}.vm_id", f"VM id {i}") for (i, _), n in owners.items())
    return vms


def _vm(
    lab: Lab, proxmox: Proxmox, node: NodePlan, storage: StoragePlan, findings: Findings
) -> VmPlan:
    assert node.host and node.address
    entry, path = lab.nodes[node.name], f"nodes.{node.name}"
    wanted: list[tuple[Purpose, str | None, int | None]] = [
        ("system", None, node.disk_bytes),
        ("shared", proxmox.shared_datastore, storage.size_bytes * (node.name == storage.node)),
        ("scratch", proxmox.scratch_datastore, entry.scratch_bytes),
    ]
    if node.disk_bytes < (least := 10 * GIB if node.role == "storage" else _LEAST_DISK_BYTES):
        message = f"{format_size(node.disk_bytes)} does not hold the system and its images"
        findings.problem(f"{path}.disk", message, f"use at least {format_size(least)}")
    if entry.scratch_bytes and not node.training:
        findings.problem(f"{path}.scratch", "no training runs on this node", "remove it")
    devices = (*sorted(node.pci), *sorted(entry.gpus.nvswitches if entry.gpus else ()))
    if len(devices) > _PCI_SLOTS:
        message = f"lists {len(devices)} devices, and a VM has {_PCI_SLOTS} slots"
        findings.problem(f"{path}.gpus", message, "split them between two nodes")
    return VmPlan(
        name=node.name,
        host=node.host,
        vm_id=entry.vm_id or default_vm_id(node.address),
        address=node.address,
        cores=node.cores,
        cpu_type=entry.cpu_type or "host",
        memory_mib=node.memory_bytes // MIB,
        disks=tuple(
            Disk(
                purpose,
                datastore or entry.datastore or proxmox.datastore,
                math.ceil(size_bytes / GIB),
            )
            for purpose, datastore, size_bytes in wanted
            if size_bytes
        ),
        devices=devices,
        origin=entry.template or proxmox.template or proxmox.image or _UBUNTU,
        protect=node.name == storage.node and storage.protect,
    )

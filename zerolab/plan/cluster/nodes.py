"""Machines: each one's size follows from its own entry alone."""

import json
import math
from dataclasses import dataclass, replace

from zerolab.lab.cards import CARDS, Card, usable_bytes
from zerolab.lab.problems import either
from zerolab.lab.schema import Gpus, Lab, Node, Role
from zerolab.lab.units import GIB, format_cpu, format_size
from zerolab.plan.cluster.resources import PER_GPU, Resources
from zerolab.plan.findings import Findings

SOURCES = ("proxmox", "ssh", "sandbox", "kubeconfig")

# The operating system, kubelet and pods outside the quota; on a control plane, Kubernetes too.
_SYSTEM = {
    "worker": Resources(1000, 2 * GIB),
    "control-plane": Resources(1250, 3 * GIB),
    "storage": Resources(1000, 1 * GIB),
}
_USABLE = 31 / 32  # the kernel keeps the rest for its page tables

# Sized for a two-core computer, since each stand-in machine reports all of the host's cores.
_SANDBOX = {
    "cp-1": {"role": "control-plane", "training": True, "cores": 2, "memory": "14Gi"},
    "worker-1": {"cores": 2, "memory": "13Gi"},
}
_SANDBOX_NODES = {name: Node.model_validate(entry) for name, entry in _SANDBOX.items()}


@dataclass(frozen=True)
class NodePlan:
    name: str
    role: Role
    training: bool
    host: str | None
    address: str | None
    cores: int
    memory_bytes: int
    disk_bytes: int
    card: Card | None
    pci: tuple[str, ...]
    room: Resources
    """What it leaves for the pods of `ai-training`."""
    reason: str


def machine_source(lab: Lab, findings: Findings) -> str:
    given = [source for source in SOURCES if getattr(lab, source) is not None]
    if not given:
        findings.problem("nodes", "the lab has no source of machines", f"add {either(SOURCES)}")
    for extra in given[1:]:
        findings.problem(extra, f"the lab takes its machines from {given[0]} already", "keep one")
    return given[0] if given else ""


def plan_nodes(lab: Lab, source: str, findings: Findings) -> dict[str, NodePlan]:
    entries = lab.nodes or (_SANDBOX_NODES if source == "sandbox" else {})
    nodes = {name: _size(name, entries[name], findings) for name in sorted(entries)}
    for name, node in entries.items():
        _check_entry(name, node, source, findings)
    if source in ("proxmox", "ssh", "sandbox"):
        _check_roles(nodes, source, findings)
    return nodes


def control_plane(nodes: dict[str, NodePlan]) -> NodePlan:
    return next(node for node in nodes.values() if node.role == "control-plane")


def size_for(role: Role, room: Resources) -> tuple[int, int]:
    """The cores and the bytes of the smallest machine that leaves that much room."""
    total = room + _SYSTEM[role]
    whole_bytes = math.ceil(total.memory_bytes / GIB) * GIB
    return max(2, math.ceil(total.cpu_millis / 1000)), math.ceil(whole_bytes / _USABLE / GIB) * GIB


def _size(name: str, node: Node, findings: Findings) -> NodePlan:
    gpus = (node.gpus.count or len(node.gpus.pci)) if node.gpus else 0
    training = node.role == "worker" or gpus > 0 if node.training is None else node.training
    system = _SYSTEM[node.role]
    wanted = PER_GPU * max(gpus, 1) if training else Resources()

    least_cores, least_bytes = size_for(node.role, Resources())
    default_cores, default_bytes = size_for(node.role, wanted)
    cores, memory_bytes = node.cores or default_cores, node.memory_bytes or default_bytes
    if cores < least_cores and node.role != "storage":
        message = f"{cores} is no more than the {format_cpu(system.cpu_millis)} CPU of the system"
        findings.problem(f"nodes.{name}.cores", message, f"use at least {least_cores}")
    if memory_bytes < least_bytes:
        message = f"{format_size(memory_bytes)} is less than the system takes on a {node.role} node"
        findings.problem(
            f"nodes.{name}.memory",
            message,
            f"use {format_size(least_bytes)} or more; the default is {format_size(default_bytes)}",
        )

    room = Resources()
    if training:
        cpu_millis = cores * 1000 - system.cpu_millis if node.cores else wanted.cpu_millis
        room_bytes = int(memory_bytes * _USABLE - system.memory_bytes) // GIB * GIB
        room = Resources(max(cpu_millis, 0), max(room_bytes, 0), gpus)
    return NodePlan(
        name=name,
        role=node.role,
        training=training,
        host=node.host,
        address=node.address,
        cores=cores,
        memory_bytes=memory_bytes,
        # The Ray image and one training environment take about 20Gi.
        disk_bytes=node.disk_bytes or (100 if training else 40) * GIB,
        card=_card(node.gpus) if node.gpus else None,
        pci=tuple(node.gpus.pci) if node.gpus else (),
        room=room,
        reason=f"{system} for the system, " + (f"{room} for pods" if training else "no training"),
    )


def _card(gpus: Gpus) -> Card:
    card = CARDS[gpus.model]
    return replace(card, memory_bytes=usable_bytes(gpus.memory_bytes or 0) or card.memory_bytes)


def _check_entry(name: str, node: Node, source: str, findings: Findings) -> None:
    path = f"nodes.{name}"
    if source == "proxmox" and not node.host:
        findings.problem(f"{path}.host", "is missing", "name the Proxmox host that runs this VM")
    if source in ("proxmox", "ssh") and not node.address:
        findings.problem(f"{path}.address", "is missing", "give the machine's static IPv4 address")
    only_vms = {
        "scratch": node.scratch_bytes,
        "cpu_type": node.cpu_type,
        "datastore": node.datastore,
        "template": node.template,
    }
    for key, value in only_vms.items():
        if value and source != "proxmox":
            findings.problem(f"{path}.{key}", "applies only to Proxmox VMs", "remove it")
    if source == "sandbox" and node.address:
        findings.problem(f"{path}.address", "the sandbox gives out its own addresses", "remove it")
    if node.role == "storage" and (node.gpus or node.training):
        findings.problem(path, "a storage node is outside Kubernetes", "remove gpus and training")
    if node.training is False and (node.gpus or node.role == "worker"):
        findings.problem(
            f"{path}.training",
            "a worker, or a node with GPUs, is there to train",
            "remove it; a run's `nodes` keeps that run elsewhere",
        )
    if not (gpus := node.gpus):
        return
    if source == "sandbox":
        findings.problem(f"{path}.gpus", "sandbox machines have no GPUs", "remove it")
    elif not gpus.pci and (source == "proxmox" or not gpus.count):
        fix = 'add pci: ["0000:01:00"]' if source == "proxmox" else "add count: 1"
        findings.problem(f"{path}.gpus", "does not say which cards to use", fix)
    elif gpus.pci and gpus.count not in (None, len(gpus.pci)):
        message = f"is {gpus.count}, but pci lists {len(gpus.pci)}"
        findings.problem(f"{path}.gpus.count", message, "remove count")


def _check_roles(nodes: dict[str, NodePlan], source: str, findings: Findings) -> None:
    for role in "control-plane", "storage":
        holders = [name for name, node in nodes.items() if node.role == role]
        for name in holders[1:]:
            message = f"{holders[0]} is the {role} node already, and a lab has one"
            findings.problem(f"nodes.{name}.role", message, "make this one a worker")
    if not any(node.role == "control-plane" for node in nodes.values()):
        fix = "give one node role: control-plane"
        if source == "sandbox":
            fix = f"`nodes` replaces the sandbox's own two, so start from {json.dumps(_SANDBOX)}"
        findings.problem("nodes", "there is no control plane", fix)
    elif not any(node.training for node in nodes.values()):
        fix = "add a worker, or set training: true on the control plane"
        findings.problem("nodes", "no node takes training pods", fix)

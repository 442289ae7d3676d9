"""What the lab file would do to VMs that exist: reboots, replacements, and what is unsafe."""

from collections.abc import Iterator
from ipaddress import IPv4Network
from urllib.parse import unquote

from zerolab.doctor.case import Case, Findings
from zerolab.doctor.survey import Guest
from zerolab.plan.cluster.vms import INTERFACES, VmPlan

_ENDS_RUNS = "its jobs are first asked to save a checkpoint, and go back into the queue"


def check_changes(case: Case) -> Findings:
    for vm in case.vms:
        if not (guest := case.deployed.get(vm.name)):
            continue
        if not case.kept(vm):
            yield from _replacement(case, vm, guest)
            continue
        address = guest.setting("ipconfig0").get("ip", vm.address).partition("/")[0]
        if address != vm.address:
            message = f"nodes.{vm.name}.address: a VM cannot move from {address} to {vm.address}"
            yield "failed", message, "restore it, or give a worker another vm_id as well"
        yield from _disks(vm, guest)
        if restarts := _differences(_needs_restart(case, vm, guest)):
            message = f"{vm.name} will be shut down and started again, for {restarts}"
            yield "warning", message, _ENDS_RUNS
        if replugs := _differences(_network_card(case, guest)):
            message = f"{vm.name} will lose its network for a moment, for {replugs}"
            yield "warning", message, "reboot the VM after a new MTU, so that its pods get it too"
    yield "ok", "no VM is rebooted or replaced", ""


def why_interrupted(case: Case, vm: VmPlan) -> str:
    """Empty unless the deploy shuts this node's VM down."""
    if not ((guest := case.deployed.get(vm.name)) and guest.running):
        return ""
    return _differences(_needs_restart(case, vm, guest)) if case.kept(vm) else "a new VM"


def _replacement(case: Case, vm: VmPlan, guest: Guest) -> Findings:
    new = f"a new VM {vm.vm_id} on {vm.host}"
    if case.plan.nodes[vm.name].role == "worker":
        yield "warning", f"{guest} will be deleted, and replaced by {new}", _ENDS_RUNS
    else:
        yield (
            "failed",
            f"{guest} holds the control plane or /shared, which {new} would not have",
            f"restore its address, and set nodes.{vm.name}.host: {guest.host} and "
            f"vm_id: {guest.vm_id}",
        )


def _disks(vm: VmPlan, guest: Guest) -> Findings:
    edited = False
    keys = {"system": f"nodes.{vm.name}.disk", "scratch": f"nodes.{vm.name}.scratch"}
    for purpose, interface in INTERFACES.items():
        wanted, found = vm.disk(purpose), guest.disk(interface)
        edited |= (wanted and (wanted.datastore, wanted.size_gib)) != found
        if not found:
            continue
        (store, size_gib), what = found, f"the {purpose} disk of {vm.name}"
        if not wanted and guest.config.get("protection"):
            fix = "restore it, or first deploy with storage.protect: false"
            yield "failed", f"{what} would be detached, and the VM is protected", fix
        elif not wanted:
            yield "warning", f"{what} will be detached", ""
        elif wanted.size_gib < size_gib:
            message = f"{what} has {size_gib}Gi, and cannot shrink to {wanted.size_gib}Gi"
            yield "failed", message, f"set {keys.get(purpose, 'storage.size')}: {size_gib}Gi"
        elif wanted.datastore != store:
            fix = "move it in Proxmox (Disk Action, Move Storage), then run `pulumi up --refresh`"
            yield "failed", f"{what} is on {store}, and not on {wanted.datastore}", fix
    drives = guest.numbered("scsi", "virtio", "sata")
    foreign = [key for key in drives if key not in INTERFACES.values() and guest.disk(key)]
    if edited and foreign:
        message = f"editing the disks of {vm.name} would detach {foreign[0]}, which is not ours"
        yield "failed", message, "detach it in Proxmox, deploy, and attach it again"


Setting = tuple[str, object, object]
"""Its name, what the VM has, and what the plan has."""


def _needs_restart(case: Case, vm: VmPlan, guest: Guest) -> Iterator[Setting]:
    network = case.plan.lab.network
    yield "MiB of memory", guest.setting("memory", "current").get("current"), vm.memory_mib
    yield "cores", guest.config.get("cores", 1), vm.cores
    yield "CPU type", guest.setting("cpu", "cputype").get("cputype"), vm.cpu_type
    held = " ".join(sorted(case.survey.held(guest)))
    yield "PCI devices", held, " ".join(sorted(vm.devices))
    address = guest.setting("ipconfig0")
    yield "gateway", address.get("gw"), network.gateway
    yield "prefix", address.get("ip", "").partition("/")[2], IPv4Network(network.cidr).prefixlen
    yield "DNS", guest.config.get("nameserver"), " ".join(network.dns)
    if case.public_key and case.public_key not in unquote(guest.config.get("sshkeys", "")):
        yield "the SSH key", "old", "new"


def _network_card(case: Case, guest: Guest) -> Iterator[Setting]:
    card, network = guest.setting("net0"), case.plan.lab.network
    yield "bridge", card.get("bridge"), case.settings.bridge
    yield "VLAN", card.get("tag"), network.vlan
    yield "MTU", card.get("mtu"), network.mtu


def _differences(settings: Iterator[Setting]) -> str:
    shown = ((name, str(old or "none"), str(new or "none")) for name, old, new in settings)
    return ", ".join(f"{name} ({old} to {new})" for name, old, new in shown if old != new)

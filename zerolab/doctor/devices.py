"""The GPUs: that each is there, is that card, and can be passed through."""

import re

from zerolab.doctor.case import Case, Findings
from zerolab.doctor.survey import Device
from zerolab.lab.cards import BY_DEVICE_ID
from zerolab.lab.problems import either
from zerolab.plan.cluster.vms import Label, VmPlan

# VFIO lets a device share its group with the bridges that lead to it.
_PCI_BRIDGE = "0604"
# Intel's desktop and laptop processors, and the Xeons that are made from them.
_NARROW_IOMMU = re.compile(r"Intel.*(Core\(TM\)|Pentium|Celeron|Xeon\(R\) (CPU )?(E3?-|W-1\d\d\d))")
_CPU_MODEL = "zerolab-39-bits"
_CPU_MODELS_FILE = "/etc/pve/virtual-guest/cpu-models.conf"


def check_iommu(case: Case) -> Findings:
    for host, vms in case.hosts.items():
        if not any(vm.devices for vm in vms):
            continue
        devices = case.survey.devices(host).values()
        if all(device.group < 0 for device in devices):
            yield (
                "failed",
                f"the IOMMU of {host} is off",
                "turn on VT-d or AMD-Vi in its firmware; an Intel host with a kernel before 6.8 "
                "also needs intel_iommu=on",
            )
            continue
        for vm in vms:
            for card in (device for device in devices if device.address in vm.devices):
                beside = [
                    f"{other.function} ({other.name})"
                    for other in devices
                    if other.group == card.group
                    and other.address not in vm.devices
                    and not other.kind.startswith(_PCI_BRIDGE)
                ]
                if beside and card.function.endswith(".0"):
                    yield (
                        "failed",
                        f"{card.address} on {host} shares IOMMU group {card.group} with "
                        f"{', '.join(beside)}",
                        "a group goes to one VM whole: give all its cards to one node, move the "
                        "card to a slot on the CPU's own lanes, or turn on ACS in the firmware",
                    )
    yield "ok", "no card shares its IOMMU group with what stays outside its VM", ""


def check_cpu_type(case: Case) -> Findings:
    """Where the IOMMU is narrower than the CPU, firmware puts a card's memory beyond its reach."""
    for vm in case.vms:
        path, model = f"nodes.{vm.name}.cpu_type", case.survey.status(vm.host)["cpuinfo"]["model"]
        if vm.cpu_type != "host":
            listed = case.survey.get(f"/nodes/{vm.host}/capabilities/qemu/cpu")
            if vm.cpu_type not in (entry["name"] for entry in listed):
                message = f"{path}: {vm.host} shows this token no CPU model {vm.cpu_type}"
                yield "failed", message, f"add it to {_CPU_MODELS_FILE}, or remove the key"
        elif (
            vm.devices and not case.plan.lab.nodes[vm.name].cpu_type and _NARROW_IOMMU.search(model)
        ):
            message = (
                f"{vm.host} has an {model}, whose IOMMU may have fewer address bits than its CPU; "
                f"{vm.name} may then fail to start, or to reach its cards' memory"
            )
            as_it_is = f"if its cards work, set {path}: host"
            if case.survey.version < (9,):
                yield "warning", message, f"Proxmox 9 has the setting for it; {as_it_is}"
                continue
            lines = rf"\ncpu-model: {_CPU_MODEL}\n\treported-model host\n\tguest-phys-bits 39\n"
            fix = (
                f"set {path}: custom-{_CPU_MODEL}, and as root on a Proxmox host, run once:\n"
                f"printf '{lines}' >>{_CPU_MODELS_FILE}\nor, {as_it_is}"
            )
            yield "warning" if case.kept(vm) else "failed", message, fix
    yield "ok", "no VM needs another CPU model", ""


def check_gpus(case: Case) -> Findings:
    for vm in case.vms:
        if vm.devices:
            yield from _check_cards(case, vm, case.survey.devices(vm.host))
            yield from _check_holders(case, vm)
    count = sum(case.plan.nodes[vm.name].room.gpus for vm in case.vms)
    yield "ok", f"all {count} are the cards named, and no other VM holds them", ""


def _check_cards(case: Case, vm: VmPlan, devices: dict[str, Device]) -> Findings:
    node, path = case.plan.nodes[vm.name], f"nodes.{vm.name}.gpus"
    assert node.card
    gpus = [f"{device.address} ({device.name})" for device in devices.values() if device.is_gpu]
    for address in node.pci:
        device = devices.get(f"{address}.0")
        if not (device and device.is_gpu):
            what = f"is {device.name}, not an NVIDIA GPU" if device else "does not exist"
            fix = f"use {either(gpus)}" if gpus else f"{vm.host} has no NVIDIA GPU"
            yield "failed", f"{path}.pci: {address} on {vm.host} {what}", fix
        elif device.device not in node.card.device_ids:
            message = f"{path}.model: {address} on {vm.host} is {device.name}, not {node.card.name}"
            if card := BY_DEVICE_ID.get(device.device):
                yield "failed", message, f"set model: {card.name}; a node's cards are all alike"
            elif device.is_before_turing:
                yield "failed", message, "take it out of the lab: it is too old for CUDA 13"
            else:
                fix = f"it is not in zerolab's table, and is planned for as {node.card.name}"
                yield "warning", message, fix
    switches = sorted(device.address for device in devices.values() if device.is_nvswitch)
    if switches != sorted(set(vm.devices) - set(node.pci)):
        yield (
            "failed",
            f"{path}.nvswitches: {vm.host} has {len(switches)} NVSwitches, which go with its cards",
            f"set nvswitches: {switches}, on one node" if switches else "remove it",
        )


def _check_holders(case: Case, vm: VmPlan) -> Findings:
    label = case.labels[vm.name]
    for guest in case.survey.guests.values():
        if guest.host != vm.host or guest == case.deployed.get(vm.name):
            continue
        taken = ", ".join(sorted(case.survey.held(guest) & set(vm.devices)))
        if not taken or guest.config.get("template"):
            continue
        message = f"nodes.{vm.name}.gpus.pci: {guest} has {taken}"
        if label.same_lab(guest.label):
            yield "failed", message, "take it from that node and deploy; then give it to this one"
        elif guest.running or guest.config.get("onboot"):
            yield "failed", message, "remove it from that VM's hardware, or use another card"
        else:
            yield "warning", message, "that VM is stopped, and cannot start while the lab runs"
    for name in map(vm.mapping, vm.devices):
        mapping = case.survey.mappings.get(name)
        if mapping and not label.same_lab(Label.read(mapping.get("description", ""))):
            message = f"the PCI mapping {name} exists, and is not this lab's"
            yield "failed", message, f"delete it, or set another nodes.{vm.name}.vm_id"

"""A planned VM as the arguments of the provider's `VmLegacy`, its only complete VM resource."""

from collections.abc import Mapping
from ipaddress import IPv4Network
from typing import Any

import pulumi

from zerolab.lab.schema import Lab
from zerolab.plan.cluster.vms import VM_USER, Disk, VmPlan


def restart_settings(lab: Lab, vm: VmPlan) -> dict[str, Any]:
    """What the provider applies by restarting the VM, but for the SSH key."""
    network = lab.network
    address = f"{vm.address}/{IPv4Network(network.cidr).prefixlen}"
    return {
        "cpu": {"type": vm.cpu_type, "cores": vm.cores},
        "memory": {"dedicated": vm.memory_mib, "floating": 0},
        "hostpcis": [
            # Left out, rombar is sent as 0.
            {
                "device": f"hostpci{slot}",
                "mapping": vm.mapping(device),
                "pcie": True,
                "rombar": True,
            }
            for slot, device in enumerate(vm.devices)
        ],
        "initialization": {
            "datastore_id": vm.disks[0].datastore,
            # Under OVMF, a guest does not find an IDE drive in time for its first boot.
            "interface": "scsi1",
            "upgrade": False,
            "dns": {"servers": network.dns} if network.dns else None,
            "ip_configs": [{"ipv4": {"address": address, "gateway": network.gateway}}],
        },
    }


def vm_arguments(
    lab: Lab,
    vm: VmPlan,
    notes: pulumi.Input[str],
    public_key: pulumi.Input[str],
    origin: Mapping[str, Any],
) -> dict[str, Any]:
    """`origin` has an `image`'s volume, or a `clone` block."""
    assert lab.proxmox
    settings = restart_settings(lab, vm)
    # No snippet: editing one would replace the VM, and uploading one needs SSH to the host.
    settings["initialization"]["user_account"] = {"username": VM_USER, "keys": [public_key]}
    system, *data = vm.disks
    card = {"bridge": lab.proxmox.bridge, "vlan_id": lab.network.vlan, "mtu": lab.network.mtu}
    return {
        **settings,
        "name": vm.name,
        "vm_id": vm.vm_id,
        "node_name": vm.host,
        "description": notes,
        "clone": origin.get("clone"),
        "machine": "q35",
        "bios": "ovmf",
        # Enrolled keys would turn Secure Boot on.
        "efi_disk": {"datastore_id": system.datastore, "type": "4m", "pre_enrolled_keys": False},
        "operating_system": {"type": "l26"},
        "scsi_hardware": "virtio-scsi-single",
        "disks": [
            {**_disk(system), "ssd": True, "import_from": origin.get("image")},
            *({**_disk(disk), "serial": disk.serial} for disk in data),
        ],
        # Without these two, the host's own optical drive is attached, and boots first.
        "cdrom": {"file_id": "none", "interface": "ide0"},
        "boot_orders": [system.interface],
        # A cloud image whose disk was enlarged panics at its first boot without one.
        "serial_devices": [{"device": "socket"}],
        "network_devices": [{"model": "virtio", **card}],
        # Without the agent, a restart is a power cut. Waiting for it takes 15 minutes a refresh.
        "agent": {"enabled": True, "wait_for_ip": {"disabled": True}},
        "reboot_after_update": True,
        "stop_on_destroy": True,
        "on_boot": True,
        "started": True,
        "protection": vm.protect,
    }


def _disk(disk: Disk) -> dict[str, Any]:
    return {
        "interface": disk.interface,
        "datastore_id": disk.datastore,
        "size": disk.size_gib,
        "iothread": True,
        "discard": "on",
        "backup": disk.purpose != "scratch",
    }


def ignored_changes(vm: VmPlan) -> list[str]:
    # The provider never reads speed limits back, and `disks[*]` has no effect.
    speeds = [f"disks[{index}].speed" for index in range(len(vm.disks))]
    # Another image or template is for new VMs only.
    for_new_vms = ["disks[0].importFrom", "clone"]
    # Moving a VM to its pool is root's work too, with the doctor's commands.
    for_new_vms.append("poolId")
    # Only root may set QEMU's arguments, as for a wider PCI window, or take them away.
    return [*speeds, *for_new_vms, "kvmArguments"]


def stored_settings(lab: Lab, vm: VmPlan) -> dict[str, dict[str, object]]:
    """What Proxmox stores for those arguments, but for the disks. `None` stands for "not set".

    A value's first key is the one whose name Proxmox may leave out.
    """
    assert lab.proxmox
    network, settings = lab.network, restart_settings(lab, vm)
    address = settings["initialization"]["ip_configs"][0]["ipv4"]["address"]
    plain = {
        "name": vm.name,
        "cores": vm.cores,
        "cpulimit": None,
        "balloon": None,
        "machine": "q35",
        "bios": "ovmf",
        "scsihw": "virtio-scsi-single",
        "sockets": 1,
        "onboot": 1,
        "protection": int(vm.protect),
        "nameserver": " ".join(network.dns),
    }
    card = {"bridge": lab.proxmox.bridge, "tag": network.vlan, "mtu": network.mtu}
    return {
        **{key: {"": value} for key, value in plain.items()},
        "cpu": {"cputype": vm.cpu_type},
        "memory": {"current": vm.memory_mib},
        "agent": {"enabled": 1},
        "boot": {"order": vm.disks[0].interface},
        "ipconfig0": {"ip": address, "gw": network.gateway},
        "net0": {**card, "link_down": None, "firewall": None},
        "ide0": {"file": "none"},
        "scsi1": {"media": "cdrom"},
        "efidisk0": {"efitype": "4m"},
        **{
            slot["device"]: {"mapping": slot["mapping"], "pcie": 1} for slot in settings["hostpcis"]
        },
    }

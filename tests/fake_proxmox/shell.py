"""The commands that a drift report has root run on a Proxmox host."""

import shlex

from fake_proxmox.vms import power


def run_as_root(pve, host, command):
    match shlex.split(command):
        case ["pvesh", "create", "/cluster/mapping/pci", "--id", name, "--map", entry, *rest]:
            assert rest[0] == "--description"
            pve.mappings[name] = {"map": [entry], "description": rest[1]}
        case ["pveum", "acl", "delete", path, "--roles", role, kind, holder]:
            entry = {"path": path, "roleid": role, "type": kind[2:-1], "ugid": holder}
            pve.others_rights.remove(entry)
        case ["qm", "disk", "move", vm_id, key, datastore, "--delete", "1"]:
            config = pve.vms[int(vm_id)].config
            config[key] = f"{datastore}:{config[key].partition(':')[2]}"
        case ["qm", verb, vm_id, *arguments] if pve.vms[int(vm_id)].host == host:
            _qm(pve, verb, int(vm_id), arguments)
        case _:
            raise AssertionError(f"on {host}: {command}")


def _qm(pve, verb, vm_id, arguments):
    vm = pve.vms[vm_id]
    match [verb, *arguments]:
        case ["start" | "shutdown" | "reboot"]:
            power(pve, vm_id, verb)
        case ["migrate", target, "--with-local-disks"] if vm.status == "stopped":
            vm.host = target
        case ["set", "--revert", key] if key in vm.booted:
            vm.config[key] = vm.booted[key]
        case ["set", "--delete" | "--revert", key]:
            del vm.config[key]
        case ["set", "--description", text]:
            vm.config["description"] = text
        case ["set", option, drive]:
            [unused] = (key for key, value in vm.config.items() if value == drive.split(",")[0])
            del vm.config[unused]
            vm.config[option[2:]] = f"{drive},size={pve.volumes[drive.split(',')[0]]}"
        case _:
            raise AssertionError((verb, arguments))


def detach(pve, vm_id, key):
    """As the button in Proxmox does: the volume stays, as an unused one."""
    volume, *settings = pve.vms[vm_id].config.pop(key).split(",")
    pve.volumes[volume] = next(part[5:] for part in settings if part.startswith("size="))
    pve.vms[vm_id].config["unused0"] = volume

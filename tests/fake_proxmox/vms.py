"""The calls about VMs."""

import json
import re
import secrets

from fake_proxmox.accepted import NODE, QEMU, SETTING_PRIVILEGES, split
from fake_proxmox.hosts import handles, task
from fake_proxmox.model import ApiError, Vm

IMAGE_DISK_MIB = 3584
HANDLERS = {}
_DRIVE = re.compile(r"(scsi|virtio|ide|efidisk)\d+")
# Since Proxmox 8.1, `memory` is text in answers.
_NUMBERS = "acpi balloon ciupgrade cores numa onboot protection sockets tablet template cpulimit"
_NOT_HOT_PLUGGED = "memory cores sockets cpu hostpci bios machine vga args"


def size_mib(text):
    return (int(text.rstrip("MGT")) << {"M": 20, "G": 30, "T": 40}.get(text[-1], 0)) >> 20


def _join(first, options):
    return ",".join([first, *(f"{key}={value}" for key, value in sorted(options.items()))])


def _size(mib):
    return f"{mib}M" if mib % 1024 else f"{mib >> 10}G"


def _find(pve, node, vmid, privilege):
    pve.require(f"/vms/{vmid}", privilege)
    if vmid not in pve.vms or pve.vms[vmid].host != node:
        raise ApiError(f"Configuration file 'nodes/{node}/qemu-server/{vmid}.conf' does not exist")
    return pve.vms[vmid]


def _require(pve, vmid, pool, privilege):
    """`pool` is the one in which the VM is being created."""
    if not (pool and privilege in pve.privileges(f"/pool/{pool}")):
        pve.require(f"/vms/{vmid}", privilege)


def _refuse_taken(pve, vmid, pool):
    if pool and pool not in pve.pools:
        raise ApiError(f"pool '{pool}' does not exist")
    _require(pve, vmid, pool, "VM.Allocate")
    if vmid in pve.vms:
        host = pve.vms[vmid].host
        raise ApiError(f"unable to create VM {vmid} - VM {vmid} already exists on node '{host}'")


@handles("GET /cluster/nextid", HANDLERS)
def next_id(pve, query):
    if int(query["vmid"]) in pve.vms:
        errors = {"vmid": f"VM {query['vmid']} already exists"}
        raise ApiError("Parameter verification failed.", 400, errors)
    return query["vmid"]


@handles("GET /cluster/resources", HANDLERS)
def listing(pve, _):
    return [
        {
            "id": f"{vm.kind}/{vmid}",
            "type": vm.kind,
            "vmid": vmid,
            "node": vm.host,
            "name": vm.config.get("name", ""),
            "status": vm.status if pve.hosts[vm.host].online else "unknown",
            "maxmem": int(vm.config.get("memory", 512)) << 20,
            **({"pool": vm.pool} if vm.pool and pve.sees_pool(vm.pool) else {}),
        }
        for vmid, vm in list(pve.vms.items())
        if "VM.Audit" in pve.privileges(f"/vms/{vmid}")
    ]


def _permit(pve, vmid, settings, pool=None):
    for key, value in settings.items():
        kind = key.rstrip("0123456789")
        [privilege] = (p for p, kinds in SETTING_PRIVILEGES.items() if kind in kinds.split())
        _require(pve, vmid, pool, f"VM.Config.{privilege}")
        options = split(value, "host" if kind == "hostpci" else "file")
        if kind == "hostpci" and "host" in options:
            raise ApiError(f"only root can set '{key}' config for non-mapped devices")
        if kind == "hostpci" and value:
            pve.require(f"/mapping/pci/{options['mapping']}", "Mapping.Use")
        if kind == "net" and value:
            pve.require(f"/sdn/zones/localnetwork/{options['bridge']}", "SDN.Use")
        if options.get("file") == "cdrom":
            pve.require("/", "Sys.Console")


def _store(pve, vmid, vm, settings):
    """As Proxmox does: allocates volumes, drops import-from, and draws MAC addresses."""
    config = dict(vm.config)
    for key in filter(None, re.split("[,;]", settings.pop("delete", ""))):
        if _DRIVE.fullmatch(key) and key in config and config.get("protection"):
            raise ApiError(f"can't remove drive '{key}' - protection mode enabled")
        config.pop(key, None)
    for key, text in sorted(settings.items()):
        if _DRIVE.fullmatch(key):
            config[key] = _drive(pve, vmid, vm.host, config, key, split(text))
        elif key.startswith("net"):
            card = split(text, "model")
            mac = card.pop("macaddr", "BC:24:11:" + secrets.token_bytes(3).hex(":").upper())
            config[key] = _join(f"{card.pop('model')}={mac}", card)
        elif key == "description":
            config[key] = text.rstrip()
        else:
            config[key] = int(text) if key in _NUMBERS.split() else text
    vm.config = config


def _drive(pve, vmid, node, config, key, options):
    volume = options.pop("file")
    storage, _, name = volume.partition(":")
    options.pop("format", None)
    if name:
        pve.require(f"/storage/{storage}", "Datastore.AllocateSpace")
        if "images" not in pve.hosts[node].datastores.get(storage, {}).get("content", ""):
            raise ApiError(f"storage '{storage}' does not support vm images")
    if name == "cloudinit":
        volume, options["media"] = f"{storage}:vm-{vmid}-cloudinit", "cdrom"
    elif name.isdigit():
        source = options.pop("import-from", None)
        if source and source not in pve.hosts[node].files:
            raise ApiError(f"volume '{source}' does not exist")
        used = {int(number) for number in re.findall(r"-disk-(\d+)", json.dumps(config))}
        volume = f"{storage}:vm-{vmid}-disk-{min(set(range(64)) - used)}"
        mib = 4 if key == "efidisk0" else IMAGE_DISK_MIB if source else int(name) << 10
        options["size"] = _size(mib)
    elif "size" in (old := split(config.get(key, ""))) and old["file"] == volume:
        options["size"] = old["size"]  # only a resize changes it
    return _join(volume, options)


@handles(f"POST {NODE}/qemu", HANDLERS)
def create(pve, form, node):
    _refuse_taken(pve, vmid := int(form.pop("vmid")), pool := form.pop("pool", None))
    _permit(pve, vmid, form, pool)

    def work():
        _store(pve, vmid, vm := Vm(node, {}, pool=pool), form)
        pve.vms[vmid] = vm

    return task(pve, node, "qmcreate", vmid, work)


@handles(f"POST {QEMU}/clone", HANDLERS)
def clone(pve, form, node, vmid):
    source = _find(pve, node, vmid, "VM.Clone")
    _refuse_taken(pve, new := int(form["newid"]), pool := form.get("pool"))
    config = json.loads(json.dumps(source.config).replace(f"base-{vmid}-", f"vm-{new}-"))
    config |= {"template": 0, "name": form["name"], "description": form["description"]}
    made = {new: Vm(form.get("target", node), config, pool=pool)}
    return task(pve, node, "qmclone", vmid, lambda: pve.vms.update(made))


@handles(f"GET {QEMU}/config", HANDLERS)
def read(pve, _, node, vmid):
    return _find(pve, node, vmid, "VM.Audit").config


@handles(f"GET {QEMU}/pending", HANDLERS)
def pending(pve, _, node, vmid):
    vm, entries = _find(pve, node, vmid, "VM.Audit"), []
    for key in {**vm.booted, **vm.config}:
        waits = vm.status == "running" and key.rstrip("0123456789") in _NOT_HOT_PLUGGED.split()
        now, later = (vm.booted if waits else vm.config).get(key), vm.config.get(key)
        entry = {} if now is None else {"value": now}
        if now != later:
            entry |= {"delete": 1} if later is None else {"pending": later}
        entries += [{"key": key, **entry}] if entry else []
    return entries


@handles(f"PUT {QEMU}/config", HANDLERS)
def update(pve, form, node, vmid):
    vm = _find(pve, node, vmid, "VM.Audit")
    _permit(pve, vmid, {key: value for key, value in form.items() if key != "delete"})
    _store(pve, vmid, vm, form)
    pve.guests.disks_changed(vmid, vm)


@handles(f"PUT {QEMU}/cloudinit", HANDLERS)
def regenerate(pve, _, node, vmid):
    _find(pve, node, vmid, "VM.Config.Cloudinit")


@handles(f"PUT {QEMU}/resize", HANDLERS)
def resize(pve, form, node, vmid):
    vm = _find(pve, node, vmid, "VM.Config.Disk")

    def work():
        options = split(vm.config[form["disk"]])
        if size_mib(form["size"]) < size_mib(options["size"]):
            raise ApiError("shrinking disks is not supported")
        options["size"] = _size(size_mib(form["size"]))
        vm.config[form["disk"]] = _join(options.pop("file"), options)
        pve.guests.disks_changed(vmid, vm)

    return task(pve, node, "resize", vmid, work)


@handles(f"GET {QEMU}/status/current", HANDLERS)
def current(pve, _, node, vmid):
    return {"vmid": vmid, "status": _find(pve, node, vmid, "VM.Audit").status}


def power(pve, vmid, action):
    vm = pve.vms[vmid]
    if action == "start" and vm.status == "running":
        raise ApiError(f"VM {vmid} already running")
    if vm.status == "running":
        pve.guests.stop(vmid, clean=action != "stop")
    if action in ("start", "reboot"):
        vm.held = []
        vm.held = _take_devices(pve, vm)
        pve.guests.start(vmid, vm)
        vm.status, vm.booted = "running", dict(vm.config)
    else:
        vm.status, vm.held = "stopped", []


def _power_handler(action):
    def handler(pve, _, node, vmid):
        _find(pve, node, vmid, "VM.PowerMgmt")
        return task(pve, node, f"qm{action}", vmid, lambda: power(pve, vmid, action))

    return handler


for _action in "start", "stop", "shutdown", "reboot":
    HANDLERS[f"POST {QEMU}/status/{_action}"] = _power_handler(_action)


def _take_devices(pve, vm):
    taken = [path for other in pve.vms.values() if other.host == vm.host for path in other.held]
    held = []
    for slot in sorted(key for key in vm.config if key.startswith("hostpci")):
        options = split(vm.config[slot])
        mapping = pve.mappings.get(options["mapping"], {})
        entries = [e for e in map(split, mapping.get("map", [])) if e["node"] == vm.host]
        if not entries:
            raise ApiError(f"PCI device mapping not found for '{options['mapping']}'")
        if options.get("pcie") == "1" and vm.config.get("machine") != "q35":
            raise ApiError("q35 machine model is not enabled")
        paths = [_check_entry(pve, mapping, entry) for entry in entries]
        if not (free := [path for path in paths if path not in taken + held]):
            raise ApiError(f"could not find a free device for '{slot}'")
        held.append(free[0])
    return held


def _check_entry(pve, mapping, entry):
    invalid = "PCI device mapping invalid (hardware probably changed): "
    path = entry["path"] if "." in entry["path"] else f"{entry['path']}.0"
    card = next((d for d in pve.hosts[entry["node"]].devices if d["id"] == path), None)
    if card is None:
        raise ApiError(f"{invalid}pci device '{path}' not found")
    expected = {
        "id": f"{card['vendor']}:{card['device']}",
        "iommugroup": str(card["iommugroup"]),
        "subsystem-id": f"{card['subsystem_vendor']}:{card['subsystem_device']}",
        "mdev": str(card.get("mdev", 0)),
    }
    for key, actual in expected.items():
        given = {**entry, "mdev": str(mapping.get("mdev", 0))}.get(key, "missing")
        if actual.replace("0x", "") != given:
            raise ApiError(f"{invalid}'{key}' does not match ({actual} != {given})")
    return path


@handles(f"POST {QEMU}/agent/ping", HANDLERS)
def ping(pve, _, node, vmid):
    _find(pve, node, vmid, "VM.GuestAgent.Audit")
    if not pve.guests.agent_answers(vmid):
        raise ApiError("QEMU guest agent is not running")
    return {"result": {}}


@handles(f"DELETE {QEMU}", HANDLERS)
def destroy(pve, _, node, vmid):
    vm = _find(pve, node, vmid, "VM.Allocate")
    if vm.config.get("protection"):
        raise ApiError(f"can't remove VM {vmid} - protection mode enabled")
    if vm.status == "running":
        raise ApiError(f"VM {vmid} is running - destroy failed")

    def work():
        pve.guests.destroy(vmid)
        del pve.vms[vmid]

    return task(pve, node, "qmdestroy", vmid, work)

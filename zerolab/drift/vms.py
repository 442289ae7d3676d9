"""VMs, their PCI mappings and their datastores, as Proxmox has them."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import unquote

from zerolab.doctor.survey import Guest, Record, Survey
from zerolab.drift.report import FULL_PERCENT, HERE, Change, Command, Report
from zerolab.drift.texts import Difference, shown
from zerolab.errors import UnreachableError
from zerolab.proxmox import options

_DRIVES = ("scsi", "virtio", "sata", "ide", "efidisk", "tpmstate")
_DEVICES = (*_DRIVES, "hostpci", "usb", "net", "virtiofs")
# Ways into the guest or its host, which the provider does not take away.
_WAYS_IN = ("cipassword", "cicustom", "hookscript", "ivshmem", "parallel")
# What the provider changes while the VM runs.
_HOT = ("net0", "onboot", "protection", "name")
_OWN_KEYS = ("zerolab-generated", "zerolab-given")
_SIZE_KEYS = {"system": "nodes.{}.disk", "scratch": "nodes.{}.scratch", "shared": "storage.size"}
_WAIT_FOR_API = (
    "timeout 600 sh -c 'until kubectl --kubeconfig /etc/kubernetes/admin.conf get --raw /readyz; "
    "do sleep 5; done'"
)


class VmCheck:
    def __init__(self, survey: Survey, stack: str, name: str, declared: Record) -> None:
        self._survey, self._stack, self._name, self._declared = survey, stack, name, declared
        self._id, self._host = declared["vm_id"], declared["host"]
        self._reboot = f"{name} will be rebooted, which interrupts the runs on it"
        self.is_off = False

    def run(self, is_control_plane: bool, report: Report) -> None:
        for change in self._vm(is_control_plane):
            boots = any(c.command.startswith(("qm start", "qm reboot")) for c in change.commands)
            # A refresh fails at once while the API server is still starting.
            wait = [Command(self._name, _WAIT_FOR_API)] if boots and is_control_plane else []
            report.changes.append(replace(change, commands=(*change.commands, *wait)))
        for mapping, entry in self._declared["mappings"].items():
            report.changes += self._mapping(mapping, entry)
        report.warnings += self._datastores()

    def _require(self, path: str, *any_of: str) -> None:
        """Proxmox leaves out of its lists what a token may not see, as if it were deleted."""
        if not self._survey.privileges(path) & set(any_of):
            fix = f"`zerolab doctor {self._stack}` prints the commands that grant it"
            raise UnreachableError(f"the token lacks {any_of[0]} on {path}", fix)

    def _qm(self, verb: str, *arguments: str) -> Command:
        return Command(self._host, shlex.join(["qm", *verb.split(), str(self._id), *arguments]))

    def _change(self, difference: Difference, *commands: Command, caution: str = "") -> Change:
        return Change(f"vm/{self._name}", *difference, commands, caution)

    def _vm(self, is_control_plane: bool) -> Iterator[Change]:
        survey = self._survey
        self._require(f"/vms/{self._id}", "VM.Audit")
        if survey.api.is_free(self._id):
            self.is_off = True
            caution = f"{self._name} will be a new VM, with empty disks"
            if is_control_plane or "virtio0" in self._declared["disks"]:
                caution = f"restore {self._name} from a backup first: a new VM has no data"
            yield self._change(("exists", "true", "false"), caution=caution)
            return
        listed = survey.get("/cluster/resources", type="vm")
        if not (entry := next((vm for vm in listed if int(vm["vmid"]) == self._id), None)):
            raise UnreachableError(f"Proxmox has VM {self._id}, and does not list it")
        home, self._host = self._host, entry["node"]
        if not survey.online.get(self._host):
            raise UnreachableError(f"its host {self._host} is offline", "check that host")
        path = f"/nodes/{self._host}/qemu/{self._id}"
        entries = survey.get(f"{path}/pending") if entry["type"] == "qemu" else []
        now = {e["key"]: str(e["value"]) for e in entries if "value" in e}
        later = {
            e["key"]: str(e.get("pending", e.get("value"))) for e in entries if not e.get("delete")
        }
        notes, expected = now.get("description", ""), self._declared["notes"]
        if expected not in notes and now.get("name") != self._name:
            self.is_off = True
            caution = f"another guest has its id: set a new nodes.{self._name}.vm_id"
            yield self._change(("exists", "true", "false"), caution=caution)
            return
        if expected not in notes:
            restore = self._qm("set", "--description", expected)
            yield self._change(("description", expected, shown("", notes or None)), restore)
        self.is_off = survey.get(f"{path}/status/current")["status"] != "running"
        if self._host != home:
            # Pulumi would delete it there, and make a new one.
            commands = [] if self.is_off else [self._qm("shutdown")]
            commands += [self._qm("migrate", home, "--with-local-disks")]
            commands += [replace(self._qm("start"), where=home)]
            yield self._change(("host", home, self._host), *commands, caution=self._reboot)
        yield from self._disks(Guest(self._id, self._name, self._host, True, 0, later))
        yield from self._settings(now, later)
        yield from self._keys(later.get("sshkeys", ""))
        yield from self._rights()
        if self.is_off:
            # Without the API server, a refresh fails before it comes to the VM.
            start = [self._qm("start")] if is_control_plane and self._host == home else []
            yield self._change(("power", "running", "stopped"), *start)

    def _settings(self, now: dict[str, str], later: dict[str, str]) -> Iterator[Change]:
        """`later` is what it will have after its next start."""
        settings, disks = self._declared["settings"], self._declared["disks"]
        for key in {**settings, **now, **later}:
            kind = key.rstrip("0123456789")
            current, coming = (self._differences(key, config.get(key)) for config in (now, later))
            reboot = "" if self.is_off or key in _HOT else self._reboot
            if now.get(key) != later.get(key) and not current:
                pending = coming or [(key, shown(key, now.get(key)), shown(key, later.get(key)))]
                for field, *values in pending:
                    revert = self._qm("set", "--revert", key)
                    yield self._change((f"{field} at the next boot", *values), revert)  # type: ignore[arg-type]
            elif current and not coming:
                for difference in current:
                    yield self._change(difference, self._qm("reboot"), caution=reboot)
            elif key not in settings and key not in disks:
                # The provider does not see an added disk, and only root may remove a raw device.
                commands, cold = [self._qm("set", "--delete", key)], kind in ("hostpci", "sata")
                commands += [self._qm("reboot")] if cold and not self.is_off else []
                for difference in current:
                    yield self._change(difference, *commands, caution=reboot if cold else "")
            else:
                for difference in current:
                    yield self._change(difference, caution=reboot)

    def _keys(self, encoded: str) -> Iterator[Change]:
        """cloud-init would add them at the next boot. Pulumi puts the stack's own back."""
        for line in unquote(encoded).splitlines():
            if line.strip() and line.split()[-1] not in _OWN_KEYS:
                yield self._change(("sshkeys", None, shown("", line)), caution=self._reboot)

    def _rights(self) -> Iterator[Change]:
        """On this VM itself. Proxmox lists them for a token that may allocate it."""
        path, own = f"/vms/{self._id}", self._survey.api.token.rpartition("=")[0]
        for entry in self._survey.get("/access/acl"):
            holder, role = entry["ugid"], entry["roleid"]
            if entry["path"] == path and holder not in (own, own.rpartition("!")[0]):
                words = ["pveum", "acl", "delete", path, "--roles", role, f"--{entry['type']}s"]
                undo = Command(self._host, shlex.join([*words, holder]))
                yield self._change((f"permission of {holder}", None, role), undo)

    def _differences(self, key: str, text: str | None) -> list[Difference]:
        if not (expected := self._declared["settings"].get(key)):
            kind = key.rstrip("0123456789")
            added = kind in (*_DEVICES, *_WAYS_IN) and key not in self._declared["disks"]
            return [(key, None, shown(key, text))] if added and text else []
        first = next(iter(expected))
        if text is None and key.rstrip("0123456789") in _DEVICES:
            return [(key, ",".join(f"{k}={v}" for k, v in expected.items() if v), None)]
        # Proxmox takes one socket and one core where none is set.
        actual = options(text or ("1" if key in ("cores", "sockets") else ""), first)
        pairs = {part: (_set(value), _set(actual.get(part))) for part, value in expected.items()}
        return [
            (key if len(expected) == 1 else f"{key}.{part}", old, shown(key, new))
            for part, (old, new) in pairs.items()
            if old != new
        ]

    def _disks(self, guest: Guest) -> Iterator[Change]:
        for interface, disk in self._declared["disks"].items():
            datastore, size_gib = disk["datastore"], disk["size_gib"]
            if not (found := guest.disk(interface)):
                yield self._detached(guest, interface, disk)
                continue
            if found[0] != datastore:
                move = self._qm("disk move", interface, datastore, "--delete", "1")
                yield self._change((f"{interface}.datastore", datastore, found[0]), move)
            if found[1] != size_gib:
                # A disk cannot shrink, so the file must follow.
                key = f"zerolab:lab.{_SIZE_KEYS[disk['purpose']].format(self._name)}"
                words = ["pulumi", "config", "set", "-s", self._stack, "--path", key]
                follow = [Command(HERE, shlex.join([*words, f"{found[1]}Gi"]))]
                sizes = (f"{interface}.size", f"{size_gib}Gi", f"{found[1]}Gi")
                yield self._change(sizes, *follow if found[1] > size_gib else ())

    def _detached(self, guest: Guest, interface: str, disk: Record) -> Change:
        difference = (interface, f"{disk['size_gib']}Gi on {disk['datastore']}", None)
        unused = (guest.config[key] for key in guest.numbered("unused"))
        volumes = [volume for volume in unused if volume.startswith(f"{disk['datastore']}:")]
        if len(volumes) != 1:
            caution = f"{self._name} gets a new, empty {interface} unless you attach the old one"
            return self._change(difference, caution=caution)
        own = "ssd=1" if disk["purpose"] == "system" else f"serial=zerolab-{disk['purpose']}"
        drive = f"{volumes[0]},iothread=1,discard=on,{own}"
        return self._change(difference, self._qm("set", f"--{interface}", drive))

    def _mapping(self, name: str, expected: dict[str, str]) -> Iterator[Change]:
        resource, host = f"mapping/{name}", expected["node"]
        self._require(f"/mapping/pci/{name}", "Mapping.Audit", "Mapping.Use", "Mapping.Modify")
        if name not in self._survey.mappings:
            # Without it, a refresh fails.
            entry = ",".join(f"{key}={value}" for key, value in expected.items())
            words = ["pvesh", "create", "/cluster/mapping/pci", "--id", name, "--map", entry]
            words += ["--description", self._declared["notes"]]  # which marks it as the lab's
            yield Change(resource, "exists", "true", "false", (Command(host, shlex.join(words)),))
            return
        entries = [options(entry) for entry in self._survey.mappings[name].get("map", [])]
        if len(entries) != 1:
            yield Change(resource, "devices", "1", str(len(entries)))
        for key, value in expected.items():
            if entries and entries[0].get(key) != value:
                yield Change(resource, key, value, shown(key, entries[0].get(key)))
        # The VM would not start again.
        resource = f"host/{host}"
        if not (device := self._survey.devices(host).get(f"{expected['path']}.0")):
            caution = f"put the card back, or take it out of nodes.{self._name}.gpus"
            yield Change(resource, f"device {expected['path']}", expected["id"], None, (), caution)
            return
        for key, value in device.mapping_entry(host).items():
            if expected.get(key) != value:
                yield Change(resource, f"{key} of {expected['path']}", expected.get(key), value)

    def _datastores(self) -> Iterator[Change]:
        for name in {disk["datastore"] for disk in self._declared["disks"].values()}:
            self._require(f"/storage/{name}", "Datastore.Audit", "Datastore.AllocateSpace")
            store = self._survey.datastores(self._host).get(name, {})
            if store.get("used", 0) * 100 > store.get("total", 0) * FULL_PERCENT:
                used = f"{store['used'] / store['total']:.0%} used"
                limit = f"at most {FULL_PERCENT}% used"
                yield Change(f"host/{self._host}", f"space in {name}", limit, used)


def _set(value: object) -> str | None:
    """Proxmox stores a flag that is off as 0, or not at all."""
    return None if value in (None, "", 0, "0") else str(value)

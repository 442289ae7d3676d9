"""What Proxmox has. Each thing is asked for once, when a check first needs it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from zerolab.lab.units import parse_size
from zerolab.plan.cluster.vms import Label
from zerolab.proxmox import ProxmoxApi, options

Record = dict[str, Any]

NVIDIA = "10de"
_FIRST_TURING = 0x1E00
"""The device ids of NVIDIA's GPUs rise with their generation."""


@dataclass(frozen=True)
class Device:
    """A PCI function. Ids are in hexadecimal, without 0x."""

    function: str
    """Like 0000:01:00.0"""
    kind: str
    vendor: str
    device: str
    subsystem: str | None
    group: int
    """-1 without an IOMMU."""
    mediated: bool
    name: str

    @staticmethod
    def read(entry: Record) -> "Device":
        def digits(key: str) -> str:
            return str(entry.get(key, "")).removeprefix("0x").lower()

        subsystem = [digits("subsystem_vendor"), digits("subsystem_device")]
        return Device(
            function=entry["id"],
            kind=digits("class"),
            vendor=digits("vendor"),
            device=digits("device"),
            subsystem=":".join(subsystem) if all(subsystem) else None,
            group=int(entry["iommugroup"]),
            mediated=bool(entry.get("mdev")),
            name=entry.get("device_name") or f"device {digits('vendor')}:{digits('device')}",
        )

    @property
    def address(self) -> str:
        return self.function.partition(".")[0]

    def mapping_entry(self, host: str) -> dict[str, str]:
        """What a PCI mapping must say of it, or a VM does not start."""
        entry = {"node": host, "path": self.address, "id": f"{self.vendor}:{self.device}"}
        subsystem = {"subsystem-id": self.subsystem} if self.subsystem else {}
        return {**entry, "iommugroup": str(self.group), **subsystem}

    @property
    def is_gpu(self) -> bool:
        return self.vendor == NVIDIA and self.kind.startswith("03") and self.function[-1] == "0"

    @property
    def is_before_turing(self) -> bool:
        return int(self.device, 16) < _FIRST_TURING

    @property
    def is_nvswitch(self) -> bool:
        return self.vendor == NVIDIA and self.kind.startswith("0680")


@dataclass(frozen=True)
class Guest:
    """A VM or a container that the token may see."""

    vm_id: int
    name: str
    host: str
    running: bool
    memory_bytes: int
    config: Record
    """Empty for a container, and on a host that is down."""
    pool: str | None = None
    """None also if the token may not see that pool."""

    def __str__(self) -> str:
        return f"VM {self.vm_id} ({self.name}) on {self.host}"

    @property
    def label(self) -> Label | None:
        return Label.read(self.config.get("description", ""))

    def setting(self, key: str, first: str = "") -> dict[str, str]:
        return options(str(self.config.get(key, "")), first)

    def numbered(self, *kinds: str) -> list[str]:
        """Its keys like hostpci0 and hostpci1, in order."""
        keys = (key for key in self.config if key.rstrip("0123456789") in kinds)
        return sorted((key for key in keys if key not in kinds), key=lambda key: (len(key), key))

    def disk(self, interface: str) -> tuple[str, int] | None:
        """Its datastore, and its size in whole GiB."""
        drive = self.setting(interface, "file")
        if "size" not in drive or drive.get("media") == "cdrom":
            return None
        size_bytes = int(drive["size"]) if drive["size"].isdigit() else _bytes(drive["size"])
        return drive["file"].partition(":")[0], math.ceil(size_bytes / 2**30)


def _bytes(size: str) -> int:
    return int(size[:-1]) * 2**10 if size.endswith("K") else parse_size(size)


class Survey:
    def __init__(self, api: ProxmoxApi) -> None:
        self.api = api
        self._answers: dict[object, Any] = {}

    def get(self, path: str, /, **query: str | int) -> Any:
        key = (path, *query.items())
        if key not in self._answers:
            self._answers[key] = self.api.get(path, **query)
        return self._answers[key]

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, self.get("/version")["release"].split(".")[:2]))

    @property
    def online(self) -> dict[str, bool]:
        """Every host of the cluster."""
        return {host["node"]: host["status"] == "online" for host in self.get("/nodes")}

    @cached_property
    def guests(self) -> dict[int, Guest]:
        guests = {}
        for entry in self.get("/cluster/resources", type="vm"):
            vm_id, host = int(entry["vmid"]), entry["node"]
            readable = entry["type"] == "qemu" and self.online.get(host)
            guests[vm_id] = Guest(
                vm_id=vm_id,
                name=entry.get("name", "no name"),
                host=host,
                running=entry.get("status") == "running",
                memory_bytes=int(entry.get("maxmem", 0)),
                config=(readable and self.api.config(host, vm_id)) or {},
                pool=entry.get("pool"),
            )
        return guests

    @cached_property
    def mappings(self) -> dict[str, Record]:
        return {entry["id"]: entry for entry in self.get("/cluster/mapping/pci")}

    @property
    def pools(self) -> set[str]:
        """Those on which the token has Pool.Audit."""
        return {entry["poolid"] for entry in self.get("/pools")}

    def status(self, host: str) -> Record:
        found: Record = self.get(f"/nodes/{host}/status")
        return found

    def devices(self, host: str) -> dict[str, Device]:
        # Without the empty list of classes to hide, bridges and NVSwitches are left out.
        entries = self.get(f"/nodes/{host}/hardware/pci", **{"pci-class-blacklist": ""})
        return {entry["id"]: Device.read(entry) for entry in entries}

    def datastores(self, host: str) -> dict[str, Record]:
        entries = self.get(f"/nodes/{host}/storage")
        return {entry["storage"]: entry for entry in entries if entry.get("enabled", 1)}

    def bridges(self, host: str) -> dict[str, Record]:
        entries = self.get(f"/nodes/{host}/network", type="any_bridge")
        return {entry["iface"]: entry for entry in entries}

    def privileges(self, path: str) -> set[str]:
        return set(self.get("/access/permissions", path=path).get(path, {}))

    def held(self, guest: Guest) -> set[str]:
        """The PCI addresses on its host that it may take when it starts."""
        paths = []
        for slot in guest.numbered("hostpci"):
            setting = guest.setting(slot, "host")
            paths.append(setting.get("host", ""))
            entries = map(options, self.mappings.get(setting.get("mapping", ""), {}).get("map", []))
            paths += [entry["path"] for entry in entries if entry["node"] == guest.host]
        addresses = (part.partition(".")[0].lower() for path in paths for part in path.split(";"))
        return {a if a.count(":") == 2 else f"0000:{a}" for a in addresses if a}

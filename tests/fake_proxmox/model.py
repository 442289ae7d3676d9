"""What a fake cluster has. Tests read and change it directly."""

import subprocess
from dataclasses import dataclass, field

from fake_proxmox.accepted import SETTING_PRIVILEGES

TOKEN = "zerolab@pve!deploy=0f6f7c1e-5a35-4c7b-9d0e-3b1f6a2c8d44"
GIB = 2**30
EVERYTHING = {
    *("Sys.Audit", "Sys.AccessNetwork", "SDN.Use", "VM.Allocate", "VM.Audit", "VM.Clone"),
    "Pool.Audit",
    *("VM.PowerMgmt", "VM.GuestAgent.Audit", "Mapping.Audit", "Mapping.Modify", "Mapping.Use"),
    *(f"VM.Config.{kind}" for kind in SETTING_PRIVILEGES),
    *(f"Datastore.{kind}" for kind in ("Allocate", "AllocateSpace", "AllocateTemplate", "Audit")),
}
CHANGE_VMS = {name for name in EVERYTHING if name.startswith("VM.")} - {"VM.Audit", "VM.Clone"}
POOL = "zerolab-lab-192.0.2.10"
"""Of the four-GPU example, as the stack `lab`."""


class ApiError(Exception):
    def __init__(self, message, code=500, errors=None):
        super().__init__(message)
        self.code, self.errors = code, errors


def device(function, kind, ids, group, name):
    vendor, number = ids.split(":")
    return {
        "id": function,
        "class": f"0x{kind}",
        "vendor": f"0x{vendor}",
        "device": f"0x{number}",
        "subsystem_vendor": "0x1458",
        "subsystem_device": "0x403b",
        "iommugroup": group,
        "device_name": name,
    }


def gpu(bus, number="2204", name="GA102 [GeForce RTX 3090]"):
    """A card, its audio, and the root port with which they share a group."""
    return [
        device(f"0000:00:{bus:02x}.0", "060400", "8086:1901", bus, "PCIe Controller"),
        device(f"0000:{bus:02x}:00.0", "030000", f"10de:{number}", bus, name),
        device(f"0000:{bus:02x}:00.1", "040300", "10de:1aef", bus, "High Definition Audio"),
    ]


def _datastores():
    return {
        "local": {"type": "dir", "content": "iso,vztmpl,import", "avail": 80 * GIB},
        "local-lvm": {"type": "lvmthin", "content": "rootdir,images", "avail": 1700 * GIB},
    }


@dataclass
class Host:
    address: str
    devices: list = field(default_factory=lambda: [*gpu(1), *gpu(2)])
    online: bool = True
    threads: int = 32
    cpu: str = "AMD EPYC 7302P 16-Core Processor"
    memory_gib: int = 128
    datastores: dict = field(default_factory=_datastores)
    bridges: dict = field(default_factory=lambda: {"vmbr0": {}})
    files: set = field(default_factory=set)


@dataclass
class Vm:
    host: str
    config: dict
    status: str = "stopped"
    kind: str = "qemu"
    pool: str | None = None
    held: list = field(default_factory=list)
    booted: dict = field(default_factory=dict, compare=False)
    """The config with which it was started."""


class Guests:
    """What runs inside the VMs. Here, nothing."""

    def start(self, vm_id, vm): ...
    def stop(self, vm_id, clean): ...
    def disks_changed(self, vm_id, vm): ...
    def destroy(self, vm_id): ...

    def agent_answers(self, vm_id):
        return True


@dataclass
class Cluster:
    hosts: dict = field(
        default_factory=lambda: {"pve1": Host("192.0.2.2"), "pve2": Host("192.0.2.3")}
    )
    version: str = "9.1.1"
    gateway: str = "192.0.2.1"
    tokens: set = field(default_factory=lambda: {TOKEN})
    grants: dict = field(default_factory=lambda: {"/": EVERYTHING - CHANGE_VMS})
    roles: dict = field(default_factory=dict)
    granted: dict = field(default_factory=dict)
    """By path, the privileges of each role that `run_pveum` has granted."""
    others_rights: list = field(default_factory=list)
    pools: set = field(default_factory=set)
    cpu_models: set = field(default_factory=set)
    vms: dict = field(default_factory=dict)
    mappings: dict = field(default_factory=dict)
    missing_urls: set = field(default_factory=set)
    volumes: dict = field(default_factory=dict)
    """The sizes of those that are not attached."""
    guests: Guests = field(default_factory=Guests)
    tasks: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)
    """Each as its call, its path, its parameters and the status of the answer."""
    before: object = None
    """Called with each request's call and parameters."""
    endpoint: str = ""
    ca_file: object = None

    def __post_init__(self):
        self.add_pool(POOL)

    def add_pool(self, name):
        """The token may change the VMs of its pools, and no other."""
        self.pools.add(name)
        self.grants[f"/pool/{name}"] = CHANGE_VMS | {"VM.Audit", "Pool.Audit"}

    def grant_as_the_release_did(self):
        """No pool, and every VM."""
        self.pools, self.grants = set(), {"/": EVERYTHING - CHANGE_VMS}
        self.grants["/vms"] = CHANGE_VMS | {"VM.Audit"}
        self.granted = {"/vms": [self.grants["/vms"]]}

    def privileges(self, path):
        """A grant replaces those above it, and a VM also has those of its pool."""
        vm = self.vms.get(int(path[5:])) if path.startswith("/vms/") else None
        while path not in self.grants and path != "/":
            path = path.rpartition("/")[0] or "/"
        pooled = self.privileges(f"/pool/{vm.pool}") if vm and vm.pool else set()
        return self.grants.get(path, set()) | pooled

    def sees_pool(self, name):
        return "Pool.Audit" in self.privileges(f"/pool/{name}")

    def require(self, path, *any_of):
        if not self.privileges(path) & set(any_of):
            raise ApiError(f"Permission check failed ({path}, {'|'.join(any_of)})", 403)

    def run_pveum(self, text):
        """Has a shell run the text's `pveum` lines, which must name our token and its user."""
        lines = [line for line in text.splitlines() if line.strip().startswith("pveum ")]
        script = "\n".join(['pveum() { echo "$*"; }', *lines])
        roles, token_id = self.roles, TOKEN.partition("=")[0]
        holders = ["--users", token_id.partition("!")[0], "--tokens", token_id]
        for line in subprocess.check_output(["bash", "-c", script], text=True).splitlines():
            match line.split():
                case ["role", "add", role, "--privs", privileges]:
                    roles[role] = set(privileges.split(","))
                case ["acl", "modify", path, "--roles", role, *rest] if rest == holders:
                    self.granted.setdefault(path, [self.grants.get(path, set())])
                    self.granted[path].append(roles[role])
                    self.grants[path] = set().union(*self.granted[path])
                case ["acl", "delete", path, "--roles", role, *rest] if rest == holders:
                    self.granted[path] = [
                        each for each in self.granted[path] if each != roles[role]
                    ]
                    self.grants[path] = set().union(*self.granted[path])
                case ["pool", "add", pool]:
                    self.pools.add(pool)
                case ["pool", "modify", pool, "--vms", vm_id, "--allow-move", "1"]:
                    assert pool in self.pools
                    self.vms[int(vm_id)].pool = pool
                case _:
                    raise AssertionError(line)

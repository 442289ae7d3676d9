"""What the real API accepts, as far as zerolab and the provider use it.

test_accepted.py holds these tables against Proxmox's published schema.
"""

import re

NODE = "/nodes/{node}"
QEMU = NODE + "/qemu/{vmid}"
STORE = NODE + "/storage/{storage}"

FLAG, COUNT, ANY = "[01]", r"\d+", "(?s).*"
POOL = r"[\w.-]+"
VM_ID = r"[1-9]\d{2,8}"
_DRIVE = dict.fromkeys(("backup", "iothread", "replicate"), FLAG) | {
    "file": ANY,
    "import-from": ANY,
    "size": r"\d+[KMGT]?",
    "serial": r"[\w%-]{1,20}",
    "aio": "io_uring|native|threads",
    "cache": "none|writeback",
    "discard": "on|ignore",
    "format": "raw|qcow2",
}
# A pattern for a plain value, or the patterns of a property string's keys, its default key first.
VM_SETTINGS = {
    **dict.fromkeys(
        ("acpi", "ciupgrade", "numa", "onboot", "protection", "tablet", "template"), FLAG
    ),
    **dict.fromkeys(("balloon", "cores", "sockets", "cpulimit", "memory"), COUNT),
    **dict.fromkeys(("ciuser", "description", "nameserver", "searchdomain", "tags"), ANY),
    "name": r"[a-zA-Z0-9]([a-zA-Z0-9.-]*[a-zA-Z0-9])?",
    "sshkeys": r"[\w%.~-]*",
    "bios": "seabios|ovmf",
    "machine": "q35|pc",
    "ostype": "l26",
    "keyboard": "en-us",
    "scsihw": "virtio-scsi-single|virtio-scsi-pci",
    "boot": r"order=[a-z0-9;]+",
    "cpu": r"(cputype=)?[\w-]+",
    "serial[n]": "socket",
    "agent": {"enabled": FLAG, "fstrim_cloned_disks": FLAG, "type": "virtio|isa"},
    "hostpci[n]": {"host": ANY, "mapping": ANY, "pcie": FLAG, "rombar": FLAG, "x-vga": FLAG},
    "ipconfig[n]": {"ip": r"[\d.]+/\d+", "gw": r"[\d.]+"},
    "net[n]": {
        "model": "virtio",
        **dict.fromkeys(("virtio", "macaddr"), "[0-9A-F:]{17}"),
        "bridge": r"[\w.-]+",
        **dict.fromkeys(("firewall", "link_down"), FLAG),
        **dict.fromkeys(("tag", "mtu"), r"[1-9]\d*"),
    },
    "efidisk0": {"file": ANY, "format": "raw", "efitype": "2m|4m", "pre-enrolled-keys": FLAG},
    "ide[n]": {"file": ANY, "media": "cdrom"},
    "scsi[n]": {**_DRIVE, "ssd": FLAG, "media": "cdrom"},
    "virtio[n]": _DRIVE,
}
_MAPPING = {"description": ANY, "map": ANY, "mdev": FLAG}
_WAIT = {"timeout": COUNT}
# The parameters of each call, beside those in its path.
CALLS = {
    "GET /version": {},
    "GET /nodes": {},
    "GET /pools": {"poolid": POOL},
    "GET /access/acl": {},
    "GET /access/permissions": {"path": "/.*"},
    "GET /cluster/nextid": {"vmid": VM_ID},
    "GET /cluster/resources": {"type": "vm"},
    "GET /cluster/mapping/pci": {},
    "POST /cluster/mapping/pci": {"id": r"[a-zA-Z][\w-]+", **_MAPPING},
    "GET /cluster/mapping/pci/{id}": {},
    "PUT /cluster/mapping/pci/{id}": {"delete": ANY, **_MAPPING},
    "DELETE /cluster/mapping/pci/{id}": {},
    f"GET {NODE}/status": {},
    f"GET {NODE}/capabilities/qemu/cpu": {},
    f"GET {NODE}/network": {"type": "any_bridge"},
    f"GET {NODE}/hardware/pci": {"pci-class-blacklist": ANY},
    f"GET {NODE}/query-url-metadata": {"url": "https?://.*", "verify-certificates": FLAG},
    f"GET {NODE}/storage": {},
    f"GET {NODE}/tasks/{{upid}}/status": {},
    f"GET {NODE}/tasks/{{upid}}/log": {},
    f"DELETE {NODE}/tasks/{{upid}}": {},
    f"GET {STORE}/status": {},
    f"GET {STORE}/content": {"content": ANY},
    f"GET {STORE}/content/{{volume}}": {},
    f"DELETE {STORE}/content/{{volume}}": {},
    f"POST {STORE}/download-url": {
        "url": "https?://.*",
        "content": "import|iso",
        "filename": r"[\w.-]+\.(qcow2|raw|vmdk)",
        "checksum": "[0-9a-f]+",
        "checksum-algorithm": "sha256",
        "verify-certificates": FLAG,
    },
    f"POST {NODE}/qemu": {"vmid": VM_ID, "pool": POOL, **VM_SETTINGS},
    f"GET {QEMU}/config": {},
    f"GET {QEMU}/pending": {},
    f"PUT {QEMU}/config": {"delete": ANY, **VM_SETTINGS},
    f"PUT {QEMU}/cloudinit": {},
    f"PUT {QEMU}/resize": {"disk": r"[a-z]+\d+", "size": r"\d+[KMGT]?"},
    f"POST {QEMU}/clone": {
        "newid": VM_ID,
        "pool": POOL,
        "full": FLAG,
        **dict.fromkeys(("name", "description", "storage", "target"), ANY),
    },
    f"GET {QEMU}/status/current": {},
    f"POST {QEMU}/status/start": _WAIT,
    f"POST {QEMU}/status/stop": _WAIT,
    f"POST {QEMU}/status/reboot": _WAIT,
    f"POST {QEMU}/status/shutdown": {"forceStop": FLAG, **_WAIT},
    f"POST {QEMU}/agent/ping": {},
    f"DELETE {QEMU}": {"purge": FLAG, "destroy-unreferenced-disks": FLAG},
}
# Proxmox lets a token set these with that privilege, and any other setting only root.
SETTING_PRIVILEGES = {
    "CPU": "cores sockets cpu numa cpulimit",
    "Memory": "memory balloon",
    "HWType": "acpi machine scsihw tablet serial hostpci",
    "Options": "agent bios description keyboard name onboot ostype protection template tags",
    "Disk": "boot efidisk scsi virtio unused",
    "CDROM": "ide",
    "Network": "net",
    "Cloudinit": "ciuser ciupgrade nameserver searchdomain sshkeys ipconfig",
}


def split(text, first="file"):
    pairs = (part.partition("=") for part in text.split(",") if part)
    return {(key if equals else first): (value if equals else key) for key, equals, value in pairs}


def faults(call, parameters):
    """By parameter, as in Proxmox's `errors`."""
    found = {}
    for key, value in parameters.items():
        rule = CALLS[call].get(key) or CALLS[call].get(re.sub(r"\d+$", "[n]", key))
        if rule is None:
            found[key] = "property is not defined in schema"
        elif isinstance(rule, dict):
            for part, text in split(value, next(iter(rule))).items():
                if not re.fullmatch(rule.get(part, "(?!)"), text):
                    found[key] = f"invalid format - {part}={text}"
        elif not all(re.fullmatch(rule, v) for v in (value if key == "map" else [value])):
            found[key] = f"invalid format - {value}"
    return found

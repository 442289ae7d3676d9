"""The calls about the cluster, its hosts, datastores, mappings and tasks."""

import threading
import time

from fake_proxmox.accepted import NODE, STORE
from fake_proxmox.model import GIB, ApiError

IMAGE_BYTES = 600 << 20
MAPPING = "/cluster/mapping/pci"
HANDLERS = {
    "GET /version": lambda pve, _: {"version": pve.version, "release": pve.version[:3]},
    f"GET {NODE}/capabilities/qemu/cpu": lambda pve, *_, **__: [
        {"name": name} for name in ("host", *pve.cpu_models)
    ],
    "GET /access/acl": lambda pve, query: pve.others_rights,
    "GET /access/permissions": lambda pve, query: {
        query["path"]: dict.fromkeys(pve.privileges(query["path"]), 1)
    },
    "GET /nodes": lambda pve, _: [
        {"node": name, "status": "online" if host.online else "offline"}
        for name, host in pve.hosts.items()
    ],
    f"GET {STORE}/content/{{volume}}": lambda *_, **__: {"path": "/x", "format": "raw", "size": 1},
    f"DELETE {NODE}/tasks/{{upid}}": lambda *_, **__: None,
}


def handles(call, table=HANDLERS):
    return lambda handler: table.setdefault(call, handler)


def task(pve, node, kind, target, work):
    """As in Proxmox, a failure shows in the task, and not in the answer."""
    upid = f"UPID:{node}:{len(pve.tasks) + 1:08X}:00000001:{int(time.time()):08X}:{kind}:{target}:x@pve:"  # noqa: E501
    pve.tasks[upid] = None

    def run():
        try:
            work()
            pve.tasks[upid] = "OK"
        except Exception as error:
            pve.tasks[upid] = str(error) or repr(error)

    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(1)
    return upid


@handles(f"GET {NODE}/tasks/{{upid}}/status")
def task_status(pve, _, node, upid):
    if pve.tasks[upid] is None:
        return {"upid": upid, "status": "running"}
    return {"upid": upid, "status": "stopped", "exitstatus": pve.tasks[upid]}


@handles(f"GET {NODE}/tasks/{{upid}}/log")
def task_log(pve, _, node, upid):
    return [{"n": 1, "t": f"TASK {pve.tasks[upid]}"}]


@handles("GET /pools")
def pools(pve, query):
    if name := query.get("poolid"):
        members = [{"id": f"qemu/{vmid}"} for vmid, vm in pve.vms.items() if vm.pool == name]
        return [{"poolid": name, "members": members}]
    return [{"poolid": name} for name in pve.pools if pve.sees_pool(name)]


@handles(f"GET {NODE}/status")
def status(pve, _, node):
    pve.require(f"/nodes/{node}", "Sys.Audit")
    host = pve.hosts[node]
    return {
        "cpuinfo": {"cpus": host.threads, "model": host.cpu},
        "memory": {"total": host.memory_gib * GIB},
    }


@handles(f"GET {NODE}/hardware/pci")
def devices(pve, query, node):
    pve.require("/", "Sys.Audit", "Sys.Modify")
    hidden = query.get("pci-class-blacklist", "05;06;0b").split(";")
    return [entry for entry in pve.hosts[node].devices if entry["class"][2:4] not in hidden]


@handles(f"GET {NODE}/network")
def bridges(pve, _, node):
    host = pve.hosts[node]
    usual = {"address": host.address, "cidr": f"{host.address}/24", "gateway": pve.gateway}
    return [
        {"iface": name, "type": "bridge", "active": 1, **usual, **settings}
        for name, settings in host.bridges.items()
        if {"SDN.Use", "SDN.Audit"} & pve.privileges(f"/sdn/zones/localnetwork/{name}")
    ]


@handles(f"GET {NODE}/storage")
def datastores(pve, _, node):
    return [
        {"storage": name, "active": 1, "enabled": 1, "shared": 0, **settings}
        | {"total": settings["avail"] + settings.get("used", 0)}
        for name, settings in pve.hosts[node].datastores.items()
        if pve.privileges(f"/storage/{name}") & {"Datastore.Audit", "Datastore.AllocateSpace"}
    ]


@handles(f"GET {STORE}/status")
def datastore_status(pve, _, node, storage):
    return next(entry for entry in datastores(pve, _, node) if entry["storage"] == storage)


@handles(f"GET {NODE}/query-url-metadata")
def url_metadata(pve, query, node):
    pve.require(f"/nodes/{node}", "Sys.AccessNetwork")
    if query["url"] in pve.missing_urls:
        raise ApiError("invalid server response: '404 Not Found'")
    return {"filename": query["url"].rpartition("/")[2], "size": IMAGE_BYTES}


@handles(f"POST {STORE}/download-url")
def download(pve, form, node, storage):
    pve.require(f"/storage/{storage}", "Datastore.AllocateTemplate")
    pve.require(f"/nodes/{node}", "Sys.AccessNetwork")
    host, volume = pve.hosts[node], f"{storage}:{form['content']}/{form['filename']}"
    if form["content"] not in host.datastores[storage]["content"].split(","):
        raise ApiError(f"storage '{storage}' is not configured for content-type")

    def work():
        if volume in host.files:
            raise ApiError(f"refusing to override existing file '{volume}'")
        host.files.add(volume)

    return task(pve, node, "download", form["filename"], work)


@handles(f"GET {STORE}/content")
def files(pve, _, node, storage):
    pve.require(f"/storage/{storage}", "Datastore.Audit", "Datastore.AllocateSpace")
    return [
        {"volid": volume, "content": "import", "size": IMAGE_BYTES, "format": "qcow2"}
        for volume in pve.hosts[node].files
        if volume.startswith(f"{storage}:")
    ]


@handles(f"DELETE {STORE}/content/{{volume}}")
def delete_file(pve, _, node, storage, volume):
    pve.require(f"/storage/{storage}", "Datastore.Allocate")
    volume = volume if ":" in volume else f"{storage}:{volume}"
    return task(pve, node, "imgdel", storage, lambda: pve.hosts[node].files.discard(volume))


@handles(f"GET {MAPPING}")
def mappings(pve, _):
    visible = any(name.startswith("Mapping.") for name in pve.privileges("/mapping/pci"))
    return [{"id": name, **entry} for name, entry in pve.mappings.items() if visible]


@handles(f"POST {MAPPING}")
def create_mapping(pve, form):
    pve.require("/mapping/pci", "Mapping.Modify")
    if (name := form.pop("id")) in pve.mappings:
        raise ApiError(f"create hardware mapping failed: pci ID '{name}' already defined")
    pve.mappings[name] = {}
    update_mapping(pve, form, name)  # as in Proxmox, nothing is checked until a VM starts


@handles(f"GET {MAPPING}/{{id}}")
def mapping(pve, _, id):
    if id not in pve.mappings:
        raise ApiError(f"mapping '{id}' not found")
    return {**pve.mappings[id], "type": "pci"}


@handles(f"PUT {MAPPING}/{{id}}")
def update_mapping(pve, form, id):
    pve.require("/mapping/pci", "Mapping.Modify")
    if id not in pve.mappings:
        raise ApiError(f"update hardware mapping failed: pci ID '{id}' does not exist")
    for key in form.pop("delete", "").split(","):
        pve.mappings[id].pop(key, None)
    pve.mappings[id].update({k: int(v) if k == "mdev" else v for k, v in form.items()})


@handles(f"DELETE {MAPPING}/{{id}}")
def delete_mapping(pve, _, id):
    pve.require("/mapping/pci", "Mapping.Modify")
    pve.mappings.pop(id, None)

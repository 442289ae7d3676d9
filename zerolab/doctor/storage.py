"""Datastores, and the image or template from which VMs are made."""

from collections import Counter

from zerolab.doctor.case import Case, Findings
from zerolab.lab.problems import suggest
from zerolab.lab.schema import Image
from zerolab.lab.units import GIB
from zerolab.plan.cluster.vms import INTERFACES, VmPlan
from zerolab.proxmox import RefusedError

_IMAGE_GIB = 1


def check_storage(case: Case) -> Findings:
    # By datastore and the host, or no host for one that they share.
    wanted_gib: Counter[tuple[str, str]] = Counter()
    free_gib = {}
    for host, vms in case.hosts.items():
        stores = case.survey.datastores(host)
        for (key, name, content), gib in (uses := _uses(case, vms)).items():
            if not (store := stores.get(name)):
                fit = [other for other in stores if content in stores[other]["content"].split(",")]
                fix = suggest(name, fit) if fit else "create it, or grant Datastore.Audit on it"
                yield "failed", f"{key}: {host} shows this token no datastore {name}", fix
            elif not store.get("active"):
                yield "failed", f"{name} is not active on {host}", "see `pvesm status` there"
            elif content not in store["content"].split(","):
                # The command gives the whole list, so each one names all that the lab needs.
                needed = (kind for _, other, kind in uses if other == name)
                kinds = ",".join(dict.fromkeys([*store["content"].split(","), *needed]))
                fix = f"run `pvesm set {name} --content {kinds}`, or name another in {key}"
                yield "failed", f"{name} does not take the content kind {content}", fix
            else:
                place = (name, "" if store.get("shared") else f" on {host}")
                wanted_gib[place] += gib
                free_gib[place] = int(store["avail"]) // GIB
    for place, gib in wanted_gib.items():
        if gib > free_gib[place]:
            yield (
                "failed",
                f"the lab needs {gib}Gi more of {''.join(place)}, which has {free_gib[place]}Gi",
                "lower storage.size or the nodes' disk, or name another datastore",
            )
    yield "ok", "the datastores take the disks and have room for them", ""


def _uses(case: Case, vms: list[VmPlan]) -> Counter[tuple[str, str, str]]:
    """The GiB still to be taken on one host, by the lab file's key, datastore and content kind."""
    uses: Counter[tuple[str, str, str]] = Counter()
    for vm in vms:
        guest = case.kept(vm)
        for disk in vm.disks:
            _, have_gib = (guest and guest.disk(disk.interface)) or ("", 0)
            key = f"proxmox.{disk.purpose}_datastore"
            if disk.datastore == vm.disks[0].datastore:
                own = case.plan.lab.nodes[vm.name].datastore
                key = f"nodes.{vm.name}.datastore" if own else "proxmox.datastore"
            uses[key, disk.datastore, "images"] += max(disk.size_gib - have_gib, 0)
        if isinstance(vm.origin, Image):
            images = ("proxmox.image_datastore", case.settings.image_datastore, "import")
            uses[images] = max(uses[images], 0 if guest else _IMAGE_GIB)
    return uses


def check_image(case: Case) -> Findings:
    for vm in case.vms:
        if isinstance(vm.origin, Image):
            yield from _check_download(case, vm, vm.origin)
        elif not case.kept(vm):
            yield from _check_template(case, vm, vm.origin)
    yield "ok", "every host has, or can get, what its VMs are made from", ""


def _check_download(case: Case, vm: VmPlan, image: Image) -> Findings:
    store = case.settings.image_datastore
    if case.survey.datastores(vm.host).get(store, {}).get("active"):
        files = case.survey.get(f"/nodes/{vm.host}/storage/{store}/content", content="import")
        if case.image_volume(vm) in {file["volid"] for file in files}:
            return
    try:
        case.survey.get(f"/nodes/{vm.host}/query-url-metadata", url=image.url)
    except RefusedError as error:
        if error.status == 403:
            raise
        yield (
            "failed",
            f"{vm.host} cannot fetch {image.url}: {error.reason}",
            "Ubuntu keeps a dated image for some months: name a newer one in proxmox.image: "
            "{url, sha256}. Behind a proxy, set the datacenter's own HTTP proxy",
        )


def _check_template(case: Case, vm: VmPlan, vm_id: int) -> Findings:
    template = case.survey.guests.get(vm_id)
    if not (template and template.config.get("template")):
        message = f"the token sees no template {vm_id}"
        yield "failed", message, "correct the id, or convert that VM to a template"
        return
    disks = [key for key in template.numbered("scsi", "virtio", "sata") if template.disk(key)]
    if disks != [INTERFACES["system"]] or "cloudinit" in template.config.get("ide0", ""):
        fix = "give it one disk, on scsi0, and leave ide0 free"
        yield "failed", f"the template {vm_id} has the disks {', '.join(disks) or 'none'}", fix
        return
    store, size_gib = template.disk(disks[0]) or ("", 0)
    if size_gib > vm.disks[0].size_gib:
        message = f"the template's disk has {size_gib}Gi, and a disk cannot shrink"
        yield "failed", message, f"set nodes.{vm.name}.disk: {size_gib}Gi"
    shared = case.survey.datastores(vm.host).get(store, {}).get("shared")
    if template.host != vm.host and not shared:
        message = f"the template {vm_id} is on {template.host}'s own disks, and not on {vm.host}"
        yield "failed", message, f"make one there, and name it in nodes.{vm.name}.template"

"""What the token must be allowed, and the commands that allow it."""

import shlex
from collections import defaultdict
from collections.abc import Iterator

from zerolab.doctor.case import Case, Findings

_CONFIG = ("CDROM", "Cloudinit", "CPU", "Disk", "HWType", "Memory", "Network", "Options")
_DISKS = ("Datastore.AllocateSpace", "Datastore.Audit")
# A role for each kind of path: a grant on a path replaces what is inherited from above it.
_ROLES = {
    "ZerolabAudit": ("Sys.Audit",),
    "ZerolabDownload": ("Sys.AccessNetwork", "Sys.Audit"),
    "ZerolabVms": ("VM.Allocate", "VM.Audit", "VM.PowerMgmt", *(f"VM.Config.{c}" for c in _CONFIG)),
    "ZerolabClone": ("VM.Audit", "VM.Clone"),
    "ZerolabDisks": _DISKS,
    "ZerolabImages": ("Datastore.Allocate", "Datastore.AllocateTemplate", *_DISKS),
    "ZerolabGpus": ("Mapping.Audit", "Mapping.Modify", "Mapping.Use"),
    "ZerolabBridge": ("SDN.Use",),
}


def check_privileges(case: Case) -> Findings:
    survey = case.survey
    # The provider asks the guest agent before it reboots a VM. Each version refuses the other name.
    agent = "VM.GuestAgent.Audit" if survey.version >= (9,) else "VM.Monitor"
    roles = {**_ROLES, "ZerolabVms": (*_ROLES["ZerolabVms"], agent)}

    lacking: dict[tuple[str, str], set[str]] = defaultdict(set)
    for path, grant_path, role in dict.fromkeys(_needs(case)):
        if _is_misspelt(case, path):
            continue
        if missing := set(roles[role]) - survey.privileges(path):
            lacking[grant_path, role] |= missing
    if lacking:
        words = (f"{', '.join(sorted(names))} on {path}" for (path, _), names in lacking.items())
        commands = _commands(survey.api.token, list(lacking), roles)
        fix = "\n".join(["as root on a Proxmox host, run:", *commands])
        yield "failed", f"the token lacks {'; '.join(words)}", fix
    elif "VM.Audit" not in survey.privileges("/vms"):
        message = "the token cannot see other VMs, so their memory and GPUs are not counted"
        yield "warning", message, "grant it VM.Audit on /vms"
    yield "ok", "the token has what the deploy needs", ""


def _is_misspelt(case: Case, path: str) -> bool:
    """A datastore that the token would see if it existed. That is the storage check's to say."""
    kind, _, name = path[1:].partition("/")
    if kind != "storage" or "Datastore.Audit" not in case.survey.privileges(path):
        return False
    return not any(name in case.survey.datastores(host) for host in case.hosts)


def _needs(case: Case) -> Iterator[tuple[str, str, str]]:
    """The path at which Proxmox looks, the one at which to grant, and the role."""

    def at(path: str, role: str) -> tuple[str, str, str]:
        return path, path, role

    settings = case.settings
    yield at("/", "ZerolabAudit")
    for vm in case.vms:
        # Proxmox forgets a grant on one VM when that VM is destroyed.
        yield f"/vms/{vm.vm_id}", "/vms", "ZerolabVms"
        for disk in vm.disks:
            yield at(f"/storage/{disk.datastore}", "ZerolabDisks")
        if vm.devices:
            yield at("/mapping/pci", "ZerolabGpus")
        if isinstance(vm.origin, int):
            yield at(f"/vms/{vm.origin}", "ZerolabClone")
            yield at(f"/nodes/{vm.host}", "ZerolabAudit")
        else:
            yield at(f"/storage/{settings.image_datastore}", "ZerolabImages")
            if "Sys.Modify" not in case.survey.privileges("/"):
                yield at(f"/nodes/{vm.host}", "ZerolabDownload")
        # An SDN network is listed only to those who may use or audit it.
        if case.survey.bridges(vm.host).get(settings.bridge, {}).get("type") != "vnet":
            bridge, vlan = f"/sdn/zones/localnetwork/{settings.bridge}", case.plan.lab.network.vlan
            yield f"{bridge}/{vlan}" if vlan else bridge, bridge, "ZerolabBridge"


def _commands(
    token: str, grants: list[tuple[str, str]], roles: dict[str, tuple[str, ...]]
) -> Iterator[str]:
    for role in dict.fromkeys(role for _, role in grants):
        arguments = f"{role} --privs {','.join(roles[role])}"
        yield f"pveum role add {arguments} || pveum role modify {arguments}"
    # A token with privilege separation has only what both it and its user have.
    token_id = token.rpartition("=")[0]
    holders = shlex.join(["--users", token_id.rpartition("!")[0], "--tokens", token_id])
    for path, role in grants:
        yield f"pveum acl modify {shlex.quote(path)} --roles {role} {holders}"

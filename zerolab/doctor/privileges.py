"""What the token must be allowed, and the commands that allow it."""

import shlex
from collections import defaultdict
from collections.abc import Iterator

from zerolab.doctor.case import Case, Findings

_CONFIG = ("CDROM", "Cloudinit", "CPU", "Disk", "HWType", "Memory", "Network", "Options")
_CHANGE_VMS = ("VM.Allocate", "VM.PowerMgmt", *(f"VM.Config.{kind}" for kind in _CONFIG))
_DISKS = ("Datastore.AllocateSpace", "Datastore.Audit")
# A role for each kind of path: a grant on a path replaces what is inherited from above it.
_ROLES = {
    "ZerolabAudit": ("Sys.Audit",),
    "ZerolabDownload": ("Sys.AccessNetwork", "Sys.Audit"),
    "ZerolabVms": (*_CHANGE_VMS, "VM.Audit"),
    "ZerolabSeeVms": ("Pool.Audit", "VM.Audit"),
    "ZerolabCpus": ("Mapping.Audit", "Mapping.Use"),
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
    pool = f"/pool/{case.pool}"
    if lacking:
        words = (f"{', '.join(sorted(names))} on {path}" for (path, _), names in lacking.items())
        grants, for_pool = list(lacking), (pool, "ZerolabVms") in lacking
        commands = [
            *(_pool_commands(case) if for_pool else ()),
            *_grant_commands(case, grants + [(pool, "ZerolabSeeVms")] * for_pool, roles),
        ]
        fix = "\n".join(["as root on a Proxmox host, run:", *commands])
        yield "failed", f"the token lacks {'; '.join(words)}", fix
    elif wide := [path for path in ("/vms", "/pool") if survey.privileges(path) & {*_CHANGE_VMS}]:
        # The VMs are in the pool, and the pool is granted, before anything is taken away.
        grants = [(pool, "ZerolabVms"), *((path, "ZerolabSeeVms") for path in (pool, *wide))]
        steps = [
            "another lab that shares this token or its user would lose its VMs: if there is one, "
            "first give this lab a user and a token of its own. As root on a Proxmox host, run:",
            *_pool_commands(case),
            *_grant_commands(case, grants, roles),
            f"pveum acl delete /vms --roles ZerolabVms {_holders(case)}",
        ]
        yield "warning", "the token may change every VM of the cluster", "\n".join(steps)
    yield "ok", f"the token has what the deploy needs, and may change only the VMs of {pool}", ""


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
    # Other VMs' memory, cards and addresses count too.
    if "VM.Audit" not in case.survey.privileges("/vms"):
        yield at("/vms", "ZerolabSeeVms")
    pool = f"/pool/{case.pool}"
    for vm in case.vms:
        # A VM that exists has its pool's grants. One that is to be made in the pool has them too.
        is_pooled = not case.kept(vm) and case.pool in case.survey.pools
        yield pool if is_pooled else f"/vms/{vm.vm_id}", pool, "ZerolabVms"
        # Proxmox knows this path, and asks for it, from 9.2 on.
        if vm.cpu_type != "host" and case.survey.version >= (9, 2):
            yield at(f"/mapping/cpu/{vm.cpu_type.removeprefix('custom-')}", "ZerolabCpus")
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


def _pool_commands(case: Case) -> Iterator[str]:
    """Each may fail harmlessly, since the token cannot see a pool on which it has no grant yet."""
    pool = shlex.quote(case.pool)
    if case.pool not in case.survey.pools:
        yield f"pveum pool add {pool}"
    for guest in case.deployed.values():
        if guest.pool != case.pool:
            yield f"pveum pool modify {pool} --vms {guest.vm_id} --allow-move 1"


def _grant_commands(
    case: Case, grants: list[tuple[str, str]], roles: dict[str, tuple[str, ...]]
) -> Iterator[str]:
    for role in dict.fromkeys(role for _, role in grants):
        arguments = f"{role} --privs {','.join(roles[role])}"
        yield f"pveum role add {arguments} || pveum role modify {arguments}"
    for path, role in grants:
        yield f"pveum acl modify {shlex.quote(path)} --roles {role} {_holders(case)}"


def _holders(case: Case) -> str:
    """A token with privilege separation has only what both it and its user have."""
    token_id = case.survey.api.token.rpartition("=")[0]
    return shlex.join(["--users", token_id.rpartition("!")[0], "--tokens", token_id])

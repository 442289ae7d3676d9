"""The hosts: their version, their bridge, and their memory and cores against the VMs."""

from ipaddress import IPv4Interface

from zerolab.doctor.case import Case, Findings
from zerolab.doctor.survey import Record
from zerolab.lab.problems import suggest
from zerolab.lab.schema import Network
from zerolab.lab.units import GIB, MIB, format_size

# The first that imports a disk image through the API.
_OLDEST = (8, 4)
_NEWEST_MAJOR = 9
_HOST_KEEPS_BYTES = 2 * GIB
_USUAL_MTU = 1500


def check_version(case: Case) -> Findings:
    version = case.survey.version
    name = f"Proxmox VE {case.survey.get('/version')['version']}"
    if version < _OLDEST:
        yield "failed", f"{name} is too old", "upgrade to 8.4 or later"
    elif version[0] > _NEWEST_MAJOR:
        yield "warning", f"{name} is newer than those that zerolab was written for", ""
    yield "ok", name, ""


def check_hosts(case: Case) -> Findings:
    online = case.survey.online
    for host, node in {vm.host: vm.name for vm in case.plan.vms.values()}.items():
        if host not in online:
            message = f"nodes.{node}.host: the cluster has no host {host}"
            yield "failed", message, suggest(host, online)
        elif not online[host]:
            yield "unknown", f"{host} is offline", f"start it, or take {node} out of the lab"
    yield "ok", f"online: {', '.join(case.hosts)}", ""


def check_bridge(case: Case) -> Findings:
    name, mtu = case.settings.bridge, case.plan.lab.network.mtu
    for host in case.hosts:
        bridges = case.survey.bridges(host)
        if not (bridge := bridges.get(name)):
            fix = suggest(name, bridges) if bridges else "create it, or grant SDN.Use on it"
            yield "failed", f"proxmox.bridge: {host} shows this token no bridge {name}", fix
        elif not int(bridge.get("active", 0)):
            yield "failed", f"{name} is not active on {host}", "apply its network configuration"
        elif mtu and bridge["type"] != "vnet" and mtu > int(bridge.get("mtu", _USUAL_MTU)):
            most = bridge.get("mtu", _USUAL_MTU)
            message = f"network.mtu: {mtu} is more than the {most} of {name} on {host}"
            yield "failed", message, f"use {most}, or raise the bridge's"
        elif not all(map(case.kept, case.hosts[host])):
            yield from _check_subnet(case.plan.lab.network, bridge)
    yield "ok", f"{name} is on every host", ""


def _check_subnet(network: Network, bridge: Record) -> Findings:
    """One bridge can carry several subnets, so these are only warnings, and only for new VMs."""
    if network.vlan or not bridge.get("cidr"):
        return
    name, subnet = bridge["iface"], str(IPv4Interface(bridge["cidr"]).network)
    if subnet != network.cidr:
        message = f"network.cidr is {network.cidr}, and {name} is on {subnet}"
        yield "warning", message, "check it, and whether it needs network.vlan"
    elif bridge.get("gateway") not in (None, network.gateway):
        message = f"network.gateway is {network.gateway}, and {name} has {bridge['gateway']}"
        yield "warning", message, "check it"


def check_memory(case: Case) -> Findings:
    """A VM with a GPU pins all of its memory, so none can be promised twice."""
    ours = {guest.vm_id for guest in case.deployed.values()}
    for host, vms in case.hosts.items():
        total = int(case.survey.status(host)["memory"]["total"])
        others = sum(
            guest.memory_bytes
            for guest in case.survey.guests.values()
            if guest.host == host and guest.running and guest.vm_id not in ours
        )
        room = max(total - _HOST_KEEPS_BYTES - others, 0) // GIB * GIB
        wanted = sum(vm.memory_mib for vm in vms) * MIB
        held = sum(guest.memory_bytes for guest in map(case.kept, vms) if guest and guest.running)
        if wanted > room:
            yield (
                "failed" if wanted > held else "warning",
                f"{host} has {room // GIB}Gi for the lab, after {others // GIB}Gi of other guests "
                f"and 2Gi for itself; the plan puts {format_size(wanted)} there, "
                f"in {', '.join(vm.name for vm in vms)}",
                f"lower those nodes' memory by {format_size(wanted - room)} in all, "
                "or stop other guests",
            )
    yield "ok", "every host has room for its VMs", ""


def check_cores(case: Case) -> Findings:
    for host, vms in case.hosts.items():
        threads = int(case.survey.status(host)["cpuinfo"]["cpus"])
        large = [vm for vm in vms if vm.cores > threads]
        for vm in large:
            message = f"{vm.name} has {vm.cores} cores, and {host} has {threads}"
            yield "failed", message, f"set nodes.{vm.name}.cores: {threads}"
        if not large and (total := sum(vm.cores for vm in vms)) > threads:
            yield "warning", f"VMs with {total} cores in all share the {threads} of {host}", ""
    yield "ok", "every host has cores for its VMs", ""

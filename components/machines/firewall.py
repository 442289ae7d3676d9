"""What firewall.sh must know of the lab."""

import contextlib
from collections.abc import Sequence
from ipaddress import IPv4Address
from urllib.parse import urlsplit

from zerolab.components.node_step import Machine
from zerolab.doctor.survey import Survey
from zerolab.plan.planner import Plan

# SSH, the consoles and the API. A host may also be the lab's gateway or name server.
_PROXMOX_PORTS = ("22", "5900-5999", "8006")


def firewall_values(
    plan: Plan, name: str, machines: Sequence[Machine], survey: Survey | None
) -> dict[str, str]:
    network, server = plan.lab.network, plan.storage.node
    # On a machine that is not ours, rpcbind may be there for something else.
    closes_nfs = name == server or bool(plan.vms and server)
    return {
        "MACHINES": ", ".join(sorted(machine.address for machine in machines)),
        "POD_CIDR": network.pod_cidr,
        "SERVICE_CIDR": network.service_cidr,
        "ROLE": plan.nodes[name].role,
        "CLOSE_NFS": "true" if closes_nfs else "",
        **(_proxmox(plan, survey) if survey else {"PROXMOX_HOSTS": "", "PROXMOX_PORTS": ""}),
    }


def _proxmox(plan: Plan, survey: Survey) -> dict[str, str]:
    endpoint = urlsplit(survey.api.endpoint)
    bridges = (bridge for vm in plan.vms.values() for bridge in survey.bridges(vm.host).values())
    hosts = {bridge["address"] for bridge in bridges if bridge.get("address")}
    with contextlib.suppress(ValueError):
        hosts.add(str(IPv4Address(endpoint.hostname)))
    ports = {*_PROXMOX_PORTS, str(endpoint.port or 443)}
    return {"PROXMOX_HOSTS": ", ".join(sorted(hosts)), "PROXMOX_PORTS": ", ".join(sorted(ports))}

"""The lab's addresses and ranges, and its way to the outside."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from urllib.parse import urlsplit

from zerolab.lab.schema import Lab
from zerolab.plan.cluster.nodes import NodePlan
from zerolab.plan.findings import Findings

# A name and not an address, so that more control planes can come later without a rebuild.
API_NAME = "api.zerolab.internal"

_NODE_PREFIX = 24
"""Kubernetes gives each node a range of this size for its pods."""
_SERVICE_PREFIXES = range(12, 25)
# The sources of machines on which each key has an effect. The others apply to all.
_APPLIES_TO = {
    **dict.fromkeys(("vlan", "mtu", "dns"), ("proxmox",)),
    "jump_host": ("proxmox", "ssh"),
    **dict.fromkeys(("ntp", "pod_cidr", "service_cidr"), ("proxmox", "ssh", "sandbox")),
}


@dataclass(frozen=True)
class NetworkPlan:
    proxy: str
    no_proxy: str
    """Ranges and not single nodes, so that adding a node changes nothing on the others."""
    private_ca: str


def plan_network(
    lab: Lab, source: str, nodes: dict[str, NodePlan], private_ca: str, findings: Findings
) -> NetworkPlan:
    network = lab.network
    _check_keys(lab, source, findings)
    if source in ("proxmox", "ssh", "sandbox"):
        _check_addresses(lab, nodes, findings)
        _check_ranges(lab, nodes, findings)
    direct = (
        *("localhost", "127.0.0.1", ".svc", ".cluster.local", API_NAME),
        *(network.cidr, network.pod_cidr, network.service_cidr),
        *(name.removeprefix("*") or "*" for name in network.no_proxy),
    )
    no_proxy = ",".join(dict.fromkeys(filter(None, direct))) if network.proxy else ""
    return NetworkPlan(network.proxy or "", no_proxy, private_ca)


def _check_keys(lab: Lab, source: str, findings: Findings) -> None:
    network = lab.network
    for key, sources in _APPLIES_TO.items():
        if key in network.model_fields_set and source and source not in sources:
            message = f"has no effect on machines from {source}"
            findings.problem(f"network.{key}", message, "remove it, and set it on the machines")
    if source == "proxmox" and not (network.cidr and network.gateway):
        fix = "add network: {cidr: 192.0.2.0/24, gateway: 192.0.2.1}, with your own numbers"
        findings.problem("network", "VMs need a subnet and a gateway", fix)
    elif source == "ssh" and network.proxy and not network.cidr:
        message = "is needed with a proxy, so that the nodes reach each other directly"
        findings.problem("network.cidr", message, "add the nodes' subnet, like 192.0.2.0/24")
    if network.no_proxy and not network.proxy:
        findings.problem("network.no_proxy", "there is no network.proxy", "add that, or remove it")


def _check_addresses(lab: Lab, nodes: dict[str, NodePlan], findings: Findings) -> None:
    local = list(_local_addresses(lab, nodes))
    findings.no_repeats(local)
    subnet = IPv4Network(lab.network.cidr) if lab.network.cidr else None
    for path, address in local if subnet else ():
        assert subnet
        if IPv4Address(address) not in subnet:
            message = f"{address} is outside network.cidr, {subnet}"
            findings.problem(path, message, "correct one of the two")
        elif IPv4Address(address) in (subnet.network_address, subnet.broadcast_address):
            message = f"{address} is the first or last address of {subnet}, which no machine has"
            findings.problem(path, message, "use another")


def _check_ranges(lab: Lab, nodes: dict[str, NodePlan], findings: Findings) -> None:
    network = lab.network
    inner = {key: IPv4Network(getattr(network, key)) for key in ("pod_cidr", "service_cidr")}
    ranges = {"cidr": IPv4Network(network.cidr), **inner} if network.cidr else inner
    # Without a subnet, the nodes' own addresses are all that is known of it.
    reached = [*_services(lab), *(() if network.cidr else _local_addresses(lab, nodes))]
    free = _free_range([*ranges.values(), *(IPv4Network(address) for _, address in reached)])

    for (other, first), (key, second) in itertools.combinations(ranges.items(), 2):
        if first.overlaps(second):
            message = f"{second} overlaps network.{other}, {first}"
            findings.problem(f"network.{key}", message, f"set network.{key}: {free[key]}")
    for (path, address), (key, inside) in itertools.product(reached, inner.items()):
        if IPv4Address(address) in inside:
            message = f"{address} is in {inside}, which Kubernetes uses inside the cluster"
            findings.problem(path, message, f"set network.{key}: {free[key]}")

    members = sum(node.role != "storage" for node in nodes.values())
    longest = _NODE_PREFIX - max(members - 1, 0).bit_length()
    if not 8 <= inner["pod_cidr"].prefixlen <= longest:
        message = f"{inner['pod_cidr']} does not suit {members} nodes, which take a /24 each"
        findings.problem("network.pod_cidr", message, f"use a /8 to a /{longest}")
    if inner["service_cidr"].prefixlen not in _SERVICE_PREFIXES:
        message = f"{inner['service_cidr']} is not a size for Services"
        findings.problem("network.service_cidr", message, "use a /12 to a /24")


def _local_addresses(lab: Lab, nodes: dict[str, NodePlan]) -> Iterator[tuple[str, str]]:
    if lab.network.gateway:
        yield "network.gateway", lab.network.gateway
    for name, node in nodes.items():
        if node.address:
            yield f"nodes.{name}.address", node.address


def _services(lab: Lab) -> Iterator[tuple[str, str]]:
    """What nodes talk to, where the lab file gives it by address."""
    network = lab.network
    hosts = [
        *(("network.dns", server) for server in network.dns),
        *(("network.ntp", server) for server in network.ntp),
        ("network.proxy", urlsplit(network.proxy or "").hostname),
        ("network.jump_host", urlsplit(f"//{network.jump_host or ''}").hostname),
        ("storage.nfs", (lab.storage.nfs or "").partition(":")[0]),
    ]
    for path, host in hosts:
        with contextlib.suppress(ValueError):
            yield path, str(IPv4Address(host))


def _free_range(taken: list[IPv4Network]) -> dict[str, IPv4Network | str]:
    """A suggestion for each of the two inner ranges."""
    pools = map(IPv4Network, ("172.28.0.0/14", "10.240.0.0/12", "100.64.0.0/10"))
    candidates = (part for pool in pools for part in pool.subnets(new_prefix=16))
    free = (part for part in candidates if not any(map(part.overlaps, taken)))
    return {key: next(free, "a range that is not in use") for key in ("pod_cidr", "service_cidr")}

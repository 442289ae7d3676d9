"""A first lab file, from what a Proxmox cluster has."""

import itertools
import os
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from zerolab.doctor.survey import Device, Record, Survey
from zerolab.errors import UsageError, ZerolabError
from zerolab.lab.cards import BY_DEVICE_ID
from zerolab.lab.certificates import read_certificates
from zerolab.lab.problems import BadValueError
from zerolab.lab.reader import LAB_KEY
from zerolab.lab.schema import Lab, Proxmox
from zerolab.lab.units import GIB
from zerolab.plan.planner import Plan, plan_lab
from zerolab.project.create import TEMPLATE
from zerolab.proxmox import TOKEN_VARIABLE, ProxmoxApi, RefusedError, UntrustedError, clean_token

_CA_FILE = "pve-root-ca.pem"
_RUN = {"model": "distilbert/distilgpt2", "data": "data/lab-notes.jsonl", "steps": 20}
# DHCP pools tend to lie in the middle of a subnet, and routers at its ends.
_FROM_THE_END = 45
_HOST_KEEPS_GIB = 4
_LEAST_SHARED_GIB = 20


def draft_files(
    stack: str, endpoint: str, ca_file: Path | None, insecure: bool, first_address: str | None
) -> tuple[dict[str, bytes], list[str]]:
    """The stack's files by their path in the project, and what their owner should know."""
    if ca_file and insecure:
        raise UsageError("--ca-file and --insecure exclude each other")
    try:
        settings = Proxmox(
            endpoint=endpoint, ca_file=_CA_FILE if ca_file else None, insecure=insecure
        )
        ca = read_certificates(ca_file) if ca_file else ""
    except ValidationError:
        fix = "write it like https://pve:8006"
        raise UsageError(f"--from-proxmox: {endpoint!r} is not an HTTPS address", fix) from None
    except BadValueError as error:
        raise UsageError(f"--ca-file: {error}", error.fix) from None
    token = clean_token(os.environ.get(TOKEN_VARIABLE))
    try:
        survey = Survey(ProxmoxApi(settings.endpoint, token, ca, insecure))
        text, notes = _draft(settings, survey, first_address)
    except UntrustedError as error:
        fix = (
            "copy /etc/pve/pve-root-ca.pem from the host and give it as --ca-file, with a name or "
            "address that the certificate lists; or pass --insecure"
        )
        raise UntrustedError(error.message, fix) from None
    except RefusedError as error:
        raise ZerolabError(error.message, "grant the token and its user PVEAuditor on /") from None
    files = {
        f"stacks/Pulumi.{stack}.yaml": text.encode(),
        f"stacks/{stack}.lock.json": (TEMPLATE / "stacks/local.lock.json").read_bytes(),
    }
    return files | ({_CA_FILE: ca.encode()} if ca else {}), notes


def _draft(settings: Proxmox, survey: Survey, first_address: str | None) -> tuple[str, list[str]]:
    hosts = sorted(host for host, online in survey.online.items() if online)
    notes = [f"{host} is offline, and is left out." for host in survey.online if host not in hosts]
    nodes: dict[str, dict[str, Any]] = {}
    for host in hosts:
        for gpus in _free_gpus(survey, host, notes):
            nodes[f"gpu-{len(nodes) + 1}"] = {"host": host, "gpus": gpus}
    if not nodes:
        notes.append("No free GPU was found, so the lab has one worker without any.")
        nodes["worker-1"] = {"host": hosts[0]}
    used = sorted({node["host"] for node in nodes.values()})
    control = max(used, key=lambda host: survey.status(host)["memory"]["total"])
    nodes = {"cp-1": {"role": "control-plane", "host": control}, **nodes}

    bridge = _bridge(survey, used)
    subnet = IPv4Interface(bridge["cidr"]).network
    addresses = _free_addresses(survey, hosts, subnet, bridge["gateway"], first_address)
    for node in nodes.values():
        node["address"] = next(addresses)
    notes.append(
        f"Check that {nodes['cp-1']['address']} to {[*nodes.values()][-1]['address']} are free "
        "and outside any DHCP pool. Proxmox knows only its own hosts and VMs."
    )
    datastore = _datastore(survey, control)
    for node in nodes.values():
        if (own := _datastore(survey, node["host"])) != datastore:
            node["datastore"] = own
    lab: dict[str, Any] = {
        "proxmox": {
            **settings.model_dump(exclude_defaults=True),
            "datastore": datastore,
            "bridge": bridge["iface"],
        },
        "network": {"cidr": str(subnet), "gateway": bridge["gateway"]},
        "nodes": nodes,
    }
    for key, spare in ("pod_cidr", "172.28.0.0/16"), ("service_cidr", "172.29.0.0/16"):
        if subnet.overlaps(IPv4Network(getattr(Lab().network, key))):
            lab["network"][key] = spare
    _fit(lab, plan_lab(Lab.model_validate(lab), {}), survey)
    lab["runs"] = {"first": _RUN}
    text = yaml.safe_dump(
        {"config": {LAB_KEY: lab}}, sort_keys=False, default_flow_style=None, width=200
    )
    return "".join(f"# {note}\n" for note in notes) + text, notes


def _free_gpus(survey: Survey, host: str, notes: list[str]) -> Iterator[dict[str, Any]]:
    """A node's `gpus` for each model of card on the host."""
    guests = [guest for guest in survey.guests.values() if guest.host == host]
    holders = {address: guest for guest in guests for address in survey.held(guest)}
    devices = survey.devices(host).values()
    by_card: dict[str, list[Device]] = {}
    for device in (device for device in devices if device.is_gpu):
        card, place = BY_DEVICE_ID.get(device.device), f"{device.address} on {host}"
        if device.address in holders:
            notes.append(f"{place} is left out: {holders[device.address]} has it.")
        elif not (card and card.since_turing):
            why = "not in zerolab's table of cards; to use it, name the nearest one"
            why = "too old for CUDA 13" if device.is_before_turing else why
            notes.append(f"{place} is left out: {device.name!r} is {why}.")
        else:
            by_card.setdefault(card.name, []).append(device)
    switches = sorted(device.address for device in devices if device.is_nvswitch)
    for name, cards in by_card.items():
        gpus = {"model": name, "pci": sorted(card.address for card in cards)}
        yield {**gpus, "nvswitches": switches} if switches else gpus


def _bridge(survey: Survey, hosts: list[str]) -> Record:
    for name, bridge in survey.bridges(hosts[0]).items():
        routed = bridge.get("cidr") and bridge.get("gateway")
        if routed and all(name in survey.bridges(host) for host in hosts):
            return bridge
    raise ZerolabError(
        f"the token sees no bridge with an IPv4 gateway on all of {', '.join(hosts)}",
        "grant it PVEAuditor on /, or write the lab file from the example in the guide",
    )


def _datastore(survey: Survey, host: str) -> str:
    """The one with the most room for disks."""
    stores = survey.datastores(host)
    usable = [name for name in stores if "images" in stores[name]["content"].split(",")]
    if not usable:
        message = f"the token sees no datastore for VM disks on {host}"
        raise ZerolabError(message, "add one, or grant the token PVEAuditor on /")
    return max(usable, key=lambda name: int(stores[name].get("avail", 0)))


def _free_addresses(
    survey: Survey, hosts: list[str], subnet: IPv4Network, gateway: str, first: str | None
) -> Iterator[str]:
    taken = {gateway, *(b.get("address") for host in hosts for b in survey.bridges(host).values())}
    for guest in survey.guests.values():
        settings = map(guest.setting, guest.numbered("ipconfig"))
        taken |= {setting.get("ip", "").partition("/")[0] for setting in settings}
    try:
        start = (
            IPv4Address(first) if first else subnet[max(subnet.num_addresses - _FROM_THE_END, 1)]
        )
    except ValueError:
        raise UsageError(f"--first-address: {first!r} is not an IPv4 address") from None
    if start not in subnet:
        raise UsageError(
            f"--first-address: {start} is outside {subnet}, which the hosts' bridge is on",
            "for VMs on another subnet or VLAN, leave it out, and edit the file afterwards",
        )
    for address in map(IPv4Address, itertools.count(int(start))):
        if not subnet.network_address < address < subnet.broadcast_address:
            raise UsageError(
                f"from {start} on, {subnet} has too few free addresses for the nodes",
                "give another with --first-address",
            )
        if str(address) not in taken:
            yield str(address)


def _fit(lab: dict[str, Any], plan: Plan, survey: Survey) -> None:
    """Writes down the sizes for which a host is too small to take the default."""
    for host in {vm.host for vm in plan.vms.values()}:
        status = survey.status(host)
        vms = [vm for vm in plan.vms.values() if vm.host == host]
        workers = [vm for vm in vms if plan.nodes[vm.name].training]
        guests = (g for g in survey.guests.values() if g.host == host and g.running)
        free_bytes = status["memory"]["total"] - sum(guest.memory_bytes for guest in guests)
        spare_gib = free_bytes // GIB - _HOST_KEEPS_GIB - sum(vm.memory_mib for vm in vms) // 1024
        for vm in workers:
            if vm.cores > status["cpuinfo"]["cpus"]:
                lab["nodes"][vm.name]["cores"] = status["cpuinfo"]["cpus"]
            if spare_gib < 0:
                gib = vm.memory_mib // 1024 + spare_gib // len(workers)
                lab["nodes"][vm.name]["memory"] = f"{max(gib, 1)}Gi"
        for shared in filter(None, (vm.disk("shared") for vm in vms)):
            # A tenth stays free, since a thin pool that fills up stops every VM in it.
            room_gib = int(survey.datastores(host)[shared.datastore]["avail"]) // GIB * 9 // 10
            room_gib -= sum(vm.disks[0].size_gib for vm in vms)
            if room_gib < shared.size_gib:
                lab["storage"] = {"size": f"{max(room_gib, _LEAST_SHARED_GIB)}Gi"}

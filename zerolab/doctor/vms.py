"""VM ids and addresses: that none of them is someone else's."""

from zerolab.doctor.case import Case, Findings
from zerolab.doctor.survey import Guest
from zerolab.plan.cluster.vms import Label


def check_ids(case: Case) -> Findings:
    for vm in case.plan.vms.values():
        ours = case.deployed.get(vm.name)
        if (ours and ours.vm_id == vm.vm_id) or case.survey.api.is_free(vm.vm_id):
            continue
        guest = case.survey.guests.get(vm.vm_id)
        if guest and not case.survey.online.get(guest.host):
            yield "unknown", f"{guest} has the id of {vm.name}, and that host is offline", ""
            continue
        holder = guest or f"a VM {vm.vm_id} that the token cannot see"
        yield (
            "failed",
            f"the id of {vm.name} is taken by {holder}",
            _advice(case.labels[vm.name], guest, f"set nodes.{vm.name}.vm_id to a free id"),
        )
    yield "ok", "every id is free, or is the lab's own VM", ""


def check_addresses(case: Case) -> Findings:
    """Against what Proxmox knows. It cannot see the other machines of the subnet."""
    holders: dict[str, list[Guest | str]] = {}
    for host in case.hosts:
        for bridge in case.survey.bridges(host).values():
            holders.setdefault(bridge.get("address", ""), []).append(f"the host {host}")
    here = (case.settings.bridge, str(case.plan.lab.network.vlan or ""))
    for guest in case.survey.guests.values():
        for key in () if guest.config.get("template") else guest.numbered("ipconfig"):
            card = guest.setting(key.replace("ipconfig", "net"))
            if (card.get("bridge"), card.get("tag", "")) == here:
                address = guest.setting(key).get("ip", "").partition("/")[0]
                holders.setdefault(address, []).append(guest)
    for vm in case.vms:
        for holder in holders.get(vm.address, []):
            other = holder if isinstance(holder, Guest) else None
            if holder != case.deployed.get(vm.name) and not (other and other.vm_id == vm.vm_id):
                yield (
                    "warning" if other and not other.running else "failed",
                    f"nodes.{vm.name}.address: {holder} has {vm.address}",
                    _advice(case.labels[vm.name], other, "use another address"),
                )
    yield "ok", "no host or VM has the nodes' addresses", ""


def _advice(label: Label, guest: Guest | None, otherwise: str) -> str:
    theirs = guest.label if guest else None
    if guest and theirs == label:
        return f"if it is this node's VM, name it {label.node} again; else {otherwise}"
    if theirs and label.same_lab(theirs):
        return f"it is this lab's {theirs.node}: remove that node and deploy, then add this one"
    if theirs and theirs.stack == label.stack:
        return (
            f"it belongs to a lab of this name with its control plane at {theirs.control_plane}. "
            f"If that is this lab, restore that address, which cannot change; else {otherwise}"
        )
    return otherwise

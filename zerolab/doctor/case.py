"""What every check is given: the plan, and what Proxmox has."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from zerolab.checks import Status
from zerolab.doctor.survey import Guest, Survey
from zerolab.lab.schema import Image, Proxmox
from zerolab.plan.cluster.vms import Label, VmPlan, image_file
from zerolab.plan.planner import Plan

Finding = tuple[Status, str, str]
"""With its message and its fix. An `ok` one counts only if the check has found nothing else."""
Findings = Iterator[Finding]


@dataclass(frozen=True)
class Case:
    plan: Plan
    labels: dict[str, Label]
    survey: Survey
    public_key: str | None = None
    """What VMs are to admit: a key, or only the comment of one. None if it is not known."""

    @property
    def settings(self) -> Proxmox:
        assert self.plan.lab.proxmox
        return self.plan.lab.proxmox

    @property
    def pool(self) -> str:
        label = next(iter(self.labels.values()))
        return self.settings.pool or f"zerolab-{label.stack}-{label.control_plane}"

    @cached_property
    def vms(self) -> list[VmPlan]:
        """Those whose host can be asked."""
        online = self.survey.online
        return [vm for vm in self.plan.vms.values() if online.get(vm.host)]

    @cached_property
    def hosts(self) -> dict[str, list[VmPlan]]:
        by_host: dict[str, list[VmPlan]] = {}
        for vm in self.vms:
            by_host.setdefault(vm.host, []).append(vm)
        return by_host

    @cached_property
    def deployed(self) -> dict[str, Guest]:
        """By node, the VM that is there for it, whether or not it will stay."""
        found: dict[str, Guest] = {}
        for guest in self.survey.guests.values():
            label = guest.label
            # A copy of our VM carries its notes, but is given another name.
            if label and label == self.labels.get(label.node) and guest.name == label.node:
                found.setdefault(label.node, guest)
                if guest.vm_id == self.plan.vms[label.node].vm_id:
                    found[label.node] = guest
        return found

    def kept(self, vm: VmPlan) -> Guest | None:
        """None if the VM is still to be created."""
        guest = self.deployed.get(vm.name)
        return guest if guest and (guest.vm_id, guest.host) == (vm.vm_id, vm.host) else None

    def image_volume(self, vm: VmPlan) -> str | None:
        if not isinstance(vm.origin, Image):
            return None
        file = image_file(vm.origin, self.labels[vm.name], vm.host)
        return f"{self.settings.image_datastore}:import/{file}"

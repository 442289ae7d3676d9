"""Proxmox VMs with their images and PCI mappings, through an API token alone."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import pulumi
import pulumi_proxmoxve as pve

from zerolab.cache import fingerprint
from zerolab.components.draining import DrainBeforeRestart, Drains, Restart
from zerolab.components.identity import Identity, public_key_of
from zerolab.components.machines.preflight import planned_public_key
from zerolab.components.machines.vm_settings import (
    ignored_changes,
    restart_settings,
    stored_settings,
    vm_arguments,
)
from zerolab.components.node_step import Machine
from zerolab.components.remote.tunnel import api_url
from zerolab.components.vm_guards import VmClaim, VmSeal
from zerolab.doctor.case import Case
from zerolab.doctor.changes import why_interrupted
from zerolab.doctor.survey import Device, Survey
from zerolab.lab.stack import Stack
from zerolab.plan.cluster.nodes import control_plane
from zerolab.plan.cluster.vms import VM_USER, VmPlan, image_file, labels
from zerolab.plan.planner import Plan


class Vms(pulumi.ComponentResource):
    machines: list[Machine]
    private_key: pulumi.Output[str]
    public_key: pulumi.Output[str]
    declared: dict[str, object]
    """Each VM as the drift check expects to find it."""
    restarts: dict[str, Restart]

    def __init__(
        self,
        name: str,
        stack: Stack,
        plan: Plan,
        survey: Survey,
        ssh_key: pulumi.Input[str] | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("zerolab:index:Vms", name, None, opts)
        self._plan, self._survey = plan, survey
        self._labels = labels(plan.nodes, stack.name)
        self._images: dict[str, pulumi.CustomResource] = {}
        api = self._survey.api
        self._proxmox = pve.Provider(
            "proxmox",
            endpoint=api.endpoint,
            api_token=api.token,
            insecure=api.insecure,
            opts=pulumi.ResourceOptions(parent=self),
        )
        self._identity = Identity("identity", pulumi.ResourceOptions(parent=self))
        self.private_key, self.public_key = self._identity.private_key, self._identity.public_key
        if ssh_key is not None:
            self.private_key = pulumi.Output.secret(ssh_key)
            self.public_key = pulumi.Output.unsecret(self.private_key.apply(public_key_of))

        self._case = Case(plan, self._labels, survey, planned_public_key())
        control, jump_host = plan.vms[control_plane(plan.nodes).name], plan.lab.network.jump_host
        url = api_url(control.address, jump_host)
        self._drains = Drains(plan, self._connection(control), self.private_key, url)
        self.machines, self.declared, self.restarts = [], {}, {}
        for vm in plan.vms.values():
            # One at a time, since creations that share a datastore time out on its lock.
            self.machines.append(self._vm(vm, self.machines[-1].after if self.machines else ()))
        self.register_outputs({})

    def _options(self, **options: Any) -> pulumi.ResourceOptions:
        return pulumi.ResourceOptions(parent=self, provider=self._proxmox, **options)

    def _connection(self, vm: VmPlan) -> dict[str, str | None]:
        return {"host": vm.address, "user": VM_USER, "jump_host": self._plan.lab.network.jump_host}

    def _vm(self, vm: VmPlan, previous: Sequence[pulumi.Resource]) -> Machine:
        api, lab = self._survey.api, self._plan.lab
        notes = self._identity.owner.apply(self._labels[vm.name].text)
        if isinstance(vm.origin, int):
            origin: dict[str, Any] = {"clone": self._clone(vm, vm.origin)}
        else:
            previous = [*previous, image := self._image(vm)]
            origin = {"image": image.id}
        last = pulumi.ResourceOptions(parent=self, depends_on=previous)
        claim = VmClaim(f"{vm.name}-claim", api, vm.vm_id, notes, last)
        mappings = [self._mapping(vm, device, notes, claim) for device in vm.devices]
        boot = fingerprint(restart_settings(lab, vm))
        restart = Restart(why_interrupted(self._case, vm), [boot, self.public_key])
        self.restarts[vm.name] = restart
        after_claim = pulumi.ResourceOptions(parent=self, depends_on=[claim])
        scope = self._drains.of_reboot(vm.name)
        drain = DrainBeforeRestart(f"{vm.name}-drain", scope, restart.why, after_claim)
        created = pve.VmLegacy(
            vm.name,
            **vm_arguments(lab, vm, notes, self.public_key, origin),
            # A token that may change every VM works without the pool, until the doctor narrows it.
            pool_id=self._case.pool if self._case.pool in self._survey.pools else None,
            opts=self._options(
                depends_on=[claim, drain, *mappings],
                ignore_changes=ignored_changes(vm),
                delete_before_replace=True,
                protect=vm.protect,
            ),
        )
        beside = pulumi.ResourceOptions(parent=self, protect=vm.protect)
        seal = VmSeal(f"{vm.name}-seal", api, vm.vm_id, notes, created, beside)
        seal.refusal.apply(_refuse)
        self.declared[vm.name] = {
            "vm_id": vm.vm_id,
            "host": vm.host,
            "notes": notes,
            "settings": stored_settings(lab, vm),
            "disks": {disk.interface: asdict(disk) for disk in vm.disks},
            "mappings": {
                vm.mapping(address): self._device(vm, address).mapping_entry(vm.host)
                for address in vm.devices
            },
        }
        return Machine(
            vm.name,
            vm.address,
            self._connection(vm),
            self.private_key,
            api_url(vm.address, lab.network.jump_host),
            # Proxmox draws a new one for each new VM.
            instance=created.network_devices.apply(_mac_address),
            boot=boot,
            after=[seal],
        )

    def _image(self, vm: VmPlan) -> pulumi.CustomResource:
        assert self._plan.lab.proxmox and not isinstance(vm.origin, int)
        if vm.host not in self._images:
            self._images[vm.host] = pve.download.File(
                f"image-{vm.host}",
                node_name=vm.host,
                datastore_id=self._plan.lab.proxmox.image_datastore,
                content_type="import",
                url=vm.origin.url,
                file_name=image_file(vm.origin, self._labels[vm.name], vm.host),
                checksum=vm.origin.sha256.lower(),
                checksum_algorithm="sha256",
                overwrite=False,
                # A refresh that cannot list the datastore forgets the file, whose name is ours.
                overwrite_unmanaged=True,
                upload_timeout=3600,
                opts=self._options(),
            )
        return self._images[vm.host]

    def _clone(self, vm: VmPlan, vm_id: int) -> dict[str, Any]:
        template = self._survey.guests.get(vm_id)  # it may be gone once the VM exists
        return {
            "vm_id": vm_id,
            "node_name": template.host if template else vm.host,
            "datastore_id": vm.disks[0].datastore,
            "full": True,
        }

    def _device(self, vm: VmPlan, address: str) -> Device:
        return self._survey.devices(vm.host)[f"{address}.0"]

    def _mapping(
        self, vm: VmPlan, address: str, notes: pulumi.Input[str], claim: VmClaim
    ) -> pulumi.CustomResource:
        """Proxmox takes a mapping that lacks any of this, and then refuses to start the VM."""
        device = self._device(vm, address)
        entry = pve.hardware.mapping.PciMapArgs(
            node=vm.host,
            path=address,  # without a function, so that the card's audio goes along
            id=f"{device.vendor}:{device.device}",
            subsystem_id=device.subsystem,
            iommu_group=device.group,
        )
        return pve.hardware.mapping.Pci(
            f"{vm.name}-{address.replace(':', '-')}",
            name=vm.mapping(address),
            comment=notes,
            maps=[entry],
            mediated_devices=device.mediated,
            # For a new name, the provider would try to edit a mapping that does not exist.
            opts=self._options(depends_on=[claim], replace_on_changes=["name"]),
        )


def _mac_address(cards: Sequence["pve.outputs.VmLegacyNetworkDevice"] | None) -> str:
    """A VM that is not ours may have none, and its seal has still to be declared."""
    return str(cards[0].mac_address) if cards else ""


def _refuse(refusal: str) -> None:
    if refusal:
        raise pulumi.RunError(refusal)

"""Keeps the Proxmox provider away from VMs that this stack did not create.

Left alone, it takes "already exists" for success, starts the stranger's VM and later destroys it.
A `VmClaim` comes before each VM, and a `VmSeal` after it, so that on deletion it comes first.
The state names both providers by their module and class, so neither may move.
"""

from dataclasses import asdict
from typing import Any

import pulumi
from pulumi import dynamic

from zerolab.components.plain_errors import plain_errors
from zerolab.errors import ZerolabError
from zerolab.proxmox import ProxmoxApi

Properties = dict[str, Any]

_KEYS = ("api", "vm_id", "notes", "vm")
_FORGET = "see 'A VM is not ours' in docs/administrator/troubleshooting.md"


def _own_config(props: Properties) -> Properties:
    """Empty if there is no VM with that id. Raises if there is one, and it is not ours."""
    api, vm_id = ProxmoxApi(**props["api"]), int(props["vm_id"])
    if api.is_free(vm_id):
        return {}
    listed = (vm for vm in api.get("/cluster/resources", type="vm") if int(vm["vmid"]) == vm_id)
    host = next((vm["node"] for vm in listed), None)
    config = api.config(host, vm_id) if host else None
    # In the preview of a new stack the notes are still unknown, and no VM can be its own.
    notes = props["notes"]
    if not (config and isinstance(notes, str) and notes in config.get("description", "")):
        what = f"({config.get('name')} on {host})" if config else "(the token cannot see it)"
        raise ZerolabError(f"VM {vm_id} {what} was not created by this stack's state", _FORGET)
    return config


class _Guard(dynamic.ResourceProvider):
    serialize_as_secret_always = False  # it has no fields

    def create(self, props: Properties) -> dynamic.CreateResult:
        return dynamic.CreateResult("guard", self._outputs(props))

    def update(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.UpdateResult:
        return dynamic.UpdateResult(self._outputs(_news))

    def diff(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.DiffResult:
        changed = [key for key in _KEYS if _olds.get(key) != _news.get(key)]
        return dynamic.DiffResult(
            changes=bool(changed or _olds.get("refusal")),
            replaces=["vm"] if "vm" in changed else [],
            delete_before_replace=True,
        )

    def _outputs(self, props: Properties) -> Properties:
        return props


class VmClaimProvider(_Guard):
    def check(self, _olds: Properties, _news: Properties) -> dynamic.CheckResult:
        """Pulumi calls this in every preview, and in `up` just before it comes to the VM."""
        try:
            _own_config(_news)
        except ZerolabError as error:
            return dynamic.CheckResult(_news, [dynamic.CheckFailure("", str(error))])
        return dynamic.CheckResult(_news, [])


class VmSealProvider(_Guard):
    def _outputs(self, props: Properties) -> Properties:
        """Does not fail: a seal that is not in the state would not stop the VM's deletion."""
        try:
            _own_config(props)
        except ZerolabError as error:
            return {**props, "refusal": str(error)}
        return {**props, "refusal": ""}

    @plain_errors
    def delete(self, _id: str, _props: Properties) -> None:
        # The provider would cut the power, and only then learn of the protection.
        if _own_config(_props).get("protection"):
            raise ZerolabError(
                f"VM {int(_props['vm_id'])} holds /shared, and is protected in Proxmox",
                "to delete it with all its files, first deploy with storage.protect: false",
            )


def _properties(api: ProxmoxApi, vm_id: int, notes: pulumi.Input[str]) -> Properties:
    return {"api": pulumi.Output.secret(asdict(api)), "vm_id": vm_id, "notes": notes}


_SECRET = pulumi.ResourceOptions(additional_secret_outputs=["api"])


class VmClaim(dynamic.Resource, module="zerolab", name="VmClaim"):
    def __init__(
        self,
        name: str,
        api: ProxmoxApi,
        vm_id: int,
        notes: pulumi.Input[str],
        opts: pulumi.ResourceOptions,
    ) -> None:
        props = _properties(api, vm_id, notes)
        super().__init__(VmClaimProvider(), name, props, opts.merge(_SECRET))


class VmSeal(dynamic.Resource, module="zerolab", name="VmSeal"):
    refusal: pulumi.Output[str]
    """Why the VM is not known to be ours, as when its id was taken just after the claim."""

    def __init__(
        self,
        name: str,
        api: ProxmoxApi,
        vm_id: int,
        notes: pulumi.Input[str],
        vm: pulumi.CustomResource,
        opts: pulumi.ResourceOptions,
    ) -> None:
        props = {**_properties(api, vm_id, notes), "vm": vm.id, "refusal": None}
        super().__init__(VmSealProvider(), name, props, opts.merge(_SECRET))

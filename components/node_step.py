"""A script on a machine as a Pulumi resource.

Pulumi's state names `NodeStepProvider` by its module and class, so neither may move.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pulumi
from pulumi import dynamic

from zerolab.components.ssh import SCRIPTS, ScriptError, Target, run_script

_INPUTS = ("address", "connection", "private_key", "script", "values", "helper")
_FIRST_CONTACT_S = 300
_LATER_CONTACT_S = 60
_DRIFTED = 3
"""What `differs` in functions.sh exits with."""

Properties = dict[str, Any]


@dataclass(frozen=True)
class Machine:
    name: str
    address: str
    """By which the other machines reach it."""
    connection: Mapping[str, pulumi.Input[Any]]
    """The fields of `Target`, but for the private key."""
    private_key: pulumi.Input[str] | None
    api_url: str
    """Where this computer would reach an API server on it."""


def _run(step: Properties, props: Properties, action: str, patience_s: float) -> tuple[str, str]:
    target = Target(**step["connection"], private_key=props.get("private_key"))
    return run_script(target, step["script"], action, props["values"], patience_s)


class NodeStepProvider(dynamic.ResourceProvider):
    serialize_as_secret_always = False  # it has no fields

    def create(self, props: Properties) -> dynamic.CreateResult:
        return dynamic.CreateResult(props["address"], self._apply(props, None))

    def update(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.UpdateResult:
        return dynamic.UpdateResult(self._apply(_news, _olds["host_key"]))

    def diff(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.DiffResult:
        changed = [key for key in (*_INPUTS, "drift") if _olds.get(key) != _news.get(key)]
        return dynamic.DiffResult(
            changes=bool(changed),
            replaces=["address"] if "address" in changed else [],
            delete_before_replace=True,
        )

    def read(self, id_: str, props: Properties) -> dynamic.ReadResult:
        """Raises if the machine is unreachable, since an empty answer would mean deleted."""
        outs = {key: value for key, value in props.items() if key != "drift"}
        try:
            _run(_pinned(props, props["host_key"]), props, "check", 0)
        except ScriptError as error:
            if error.status != _DRIFTED:
                raise
            outs["drift"] = error.output
        inputs = {key: outs[key] for key in (*_INPUTS, "drift", "__provider") if key in outs}
        return dynamic.ReadResult(id_, outs, inputs=inputs)

    def delete(self, _id: str, _props: Properties) -> None:
        _run(_pinned(_props, _props["host_key"]), _props, "remove", _LATER_CONTACT_S)
        if helper := _props.get("helper"):
            _run(helper, _props, "remove", _LATER_CONTACT_S)

    def _apply(self, props: Properties, host_key: str | None) -> Properties:
        step = _pinned(props, host_key)
        patience_s = _LATER_CONTACT_S if step["connection"]["host_key"] else _FIRST_CONTACT_S
        values = props["values"]
        if helper := props.get("helper"):
            values = {**values, "HELPER_OUTPUT": _run(helper, props, "apply", patience_s)[0]}
        output, host_key = _run(step, {**props, "values": values}, "apply", patience_s)
        return {**props, "output": output, "host_key": host_key}


def _pinned(props: Properties, host_key: str | None) -> Properties:
    return {**props, "connection": {"host_key": host_key, **props["connection"]}}


class NodeStep(dynamic.Resource, module="zerolab", name="NodeStep"):
    """Runs a script of `scripts/`, which defines `apply`, `check` and `remove`.

    `helper` is another machine and its script. That runs first, and its output reaches the step
    as HELPER_OUTPUT without passing through Pulumi's state.
    """

    output: pulumi.Output[str]
    """What `apply` printed. A secret."""
    host_key: pulumi.Output[str]

    def __init__(
        self,
        name: str,
        machine: Machine,
        script: str,
        values: Mapping[str, pulumi.Input[str]],
        opts: pulumi.ResourceOptions,
        helper: tuple[Machine, str] | None = None,
    ) -> None:
        def on(machine: Machine, script: str) -> Properties:
            text = (SCRIPTS / script).read_text("utf-8")
            return {"connection": dict(machine.connection), "script": text}

        props = {
            **on(machine, script),
            "address": machine.address,
            "private_key": machine.private_key and pulumi.Output.secret(machine.private_key),
            "values": {"NODE": machine.name, **values},
            "helper": helper and on(*helper),
            "output": None,
            "host_key": None,
        }
        secret = pulumi.ResourceOptions(additional_secret_outputs=["output", "private_key"])
        super().__init__(NodeStepProvider(), name, props, opts.merge(secret))

"""A script on a machine as a Pulumi resource.

Pulumi's state names `NodeStepProvider` by its module and class, so neither may move.
"""

import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pulumi
from pulumi import dynamic

from zerolab.components import draining
from zerolab.components.plain_errors import plain_errors, warn
from zerolab.components.remote.ssh import SCRIPTS, GoneError, ScriptError, Target, run_script
from zerolab.components.remote.step_findings import StepFinding, read_findings
from zerolab.errors import ZerolabError
from zerolab.plan.cluster.kubernetes import KubernetesPlan, describe_support

_INPUTS = ("address", "connection", "private_key", "script", "values", "helper", "instance")
_OUTPUTS = ("output", "host_key", "applied")
# A VM with much pinned memory takes minutes to start.
_BOOT_S = 600
_REMOVAL_S = 10
_NEEDS_DRAIN = 76
"""What `require_drain` in functions.sh exits with."""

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
    instance: pulumi.Input[str] | None = None
    """Of a VM: changes when it is made anew, and only then may its host key."""
    boot: str = ""
    """Of a VM: changes when it is restarted for new settings, so that steps wait for it again."""
    machine_id: pulumi.Input[str] = ""
    after: Sequence[pulumi.Resource] = ()
    """What must be done before any further step."""


def _run(step: Properties, props: Properties, action: str, patience_s: float) -> tuple[str, str]:
    target = Target(**step["connection"], private_key=props.get("private_key"))
    return run_script(target, step["script"], action, props["values"], patience_s)


class NodeStepProvider(dynamic.ResourceProvider):
    serialize_as_secret_always = False  # it has no fields

    def check(self, _olds: Properties, _news: Properties) -> dynamic.CheckResult:
        old, new = _olds.get("values", {}), _news["values"]

        def changed(texts: str) -> list[str]:
            return [
                text.replace("{old}", old[key]).replace("{new}", new[key])
                for key, text in (_news.get(texts) or {}).items()
                if old.get(key, new[key]) != new[key]
            ]

        refusals = changed("fixed")
        if wish := _news.get("kubernetes"):
            deployed = old.get("VERSION")
            try:
                new["VERSION"] = KubernetesPlan(**wish).for_lab_with(deployed)
            except ZerolabError as error:
                new["VERSION"] = deployed
                refusals.append(str(error))
            print(describe_support(new["VERSION"]), file=sys.stderr, flush=True)
        notices = changed("notices")
        for notice in notices:
            warn(notice)
        if notices and (scope := _news.get("drain")):
            draining.name_jobs_at_risk(scope)
        return dynamic.CheckResult(_news, [dynamic.CheckFailure("", text) for text in refusals])

    def create(self, props: Properties) -> dynamic.CreateResult:
        return dynamic.CreateResult(props["address"], self._apply(props, None))

    def update(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.UpdateResult:
        rebuilt = _olds.get("instance") not in (None, _news.get("instance"))
        return dynamic.UpdateResult(self._apply(_news, None if rebuilt else _olds["host_key"]))

    def diff(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.DiffResult:
        changed = [key for key in (*_INPUTS, "drift") if _olds.get(key) != _news.get(key)]
        repeat_s = _news.get("repeat_s")
        due = bool(repeat_s) and time.time() > _olds.get("applied", 0) + repeat_s
        return dynamic.DiffResult(
            changes=bool(changed) or due,
            replaces=["address"] if "address" in changed else [],
            delete_before_replace=True,
        )

    @plain_errors
    def read(self, id_: str, props: Properties) -> dynamic.ReadResult:
        """Never answers that the step is gone, since Pulumi would then forget it."""
        outs = {key: value for key, value in props.items() if key != "drift"}
        try:
            # Only the fields, since a value that someone wrote by hand may be a secret.
            if fields := [found.field for found in check_step(props) if found.needs_apply]:
                outs["drift"] = ", ".join(fields)
        except GoneError as error:
            if not props.get("instance"):
                raise
            # The same `pulumi up --refresh` must be able to start the VM, or to make it anew.
            outs["drift"] = f"unreachable: {error.message}"
        inputs = {key: value for key, value in outs.items() if key not in _OUTPUTS}
        return dynamic.ReadResult(id_, outs, inputs=inputs)

    @plain_errors
    def delete(self, _id: str, _props: Properties) -> None:
        if helper := _props.get("helper"):
            _run(helper, _props, "remove", _REMOVAL_S * 6)
        try:
            _run(_pinned(_props, _props["host_key"]), _props, "remove", _REMOVAL_S)
        except GoneError as error:
            warn(f"{_props['values']['NODE']} is left as it is: {error.message}")

    @plain_errors
    def _apply(self, props: Properties, host_key: str | None) -> Properties:
        step = _pinned(props, host_key)
        values = props["values"]
        if helper := props.get("helper"):
            values = {**values, "HELPER_OUTPUT": _run(helper, props, "apply", _BOOT_S)[0]}
        drained, scope = False, props.get("drain")
        try:
            output, seen_key = _run(step, {**props, "values": values}, "apply", _BOOT_S)
        except ScriptError as error:
            if error.status != _NEEDS_DRAIN or not scope:
                raise
            drained, values = draining.drain(scope), {**values, "DRAINED": "true"}
            output, seen_key = _run(step, {**props, "values": values}, "apply", _BOOT_S)
        # Also without a drain, since an attempt that was interrupted may have made one.
        if scope:
            draining.resume(scope, patient=drained)
        return {**props, "output": output, "host_key": seen_key, "applied": time.time()}


def apply_step(props: Properties, **changes: object) -> str:
    """Runs the `apply` of a step that is in the state, or of another `script` on its machine."""
    props = {**props, **changes}
    return _run(_pinned(props, props["host_key"]), props, "apply", _BOOT_S)[0]


def check_step(props: Properties) -> list[StepFinding]:
    """Runs the `check` of a step that is in the state. It changes nothing."""
    return read_findings(_run(_pinned(props, props["host_key"]), props, "check", 0)[0])


def _pinned(props: Properties, host_key: str | None) -> Properties:
    return {**props, "connection": {"host_key": host_key, **props["connection"]}}


class NodeStep(dynamic.Resource, module="zerolab", name="NodeStep"):
    """Runs a script of `scripts/`, which defines `apply`, `check` and `remove`.

    `helper` is another machine and its script. That runs first, and its output reaches the step
    as HELPER_OUTPUT without passing through Pulumi's state.

    `fixed` and `notices` have a text, with {old} and {new}, for some of the `values`. When such a
    value changes, the preview fails or warns with it. After `repeat_s`, the step is due again.

    `drain` says which nodes are drained if the script calls `require_drain`. With `kubernetes`, the
    provider corrects the value VERSION by the version that the step last deployed.
    """

    output: pulumi.Output[str]
    """What `apply` printed. A secret."""
    host_key: pulumi.Output[str]
    values: pulumi.Output[dict[str, str]]

    def __init__(
        self,
        name: str,
        machine: Machine,
        script: str,
        values: Mapping[str, pulumi.Input[str]],
        opts: pulumi.ResourceOptions,
        helper: tuple[Machine, str] | None = None,
        *,
        fixed: Mapping[str, str] | None = None,
        notices: Mapping[str, str] | None = None,
        repeat_s: float | None = None,
        drain: Properties | None = None,
        kubernetes: KubernetesPlan | None = None,
    ) -> None:
        def on(machine: Machine, script: str) -> Properties:
            text = (SCRIPTS / script).read_text("utf-8")
            return {"connection": dict(machine.connection), "script": text}

        props = {
            **on(machine, script),
            "address": machine.address,
            "instance": machine.instance,
            "private_key": machine.private_key and pulumi.Output.secret(machine.private_key),
            "values": {"NODE": machine.name, "BOOT": machine.boot, **values},
            "helper": helper and on(*helper),
            "fixed": fixed,
            "notices": notices,
            "repeat_s": repeat_s,
            "drain": drain,
            "kubernetes": kubernetes and asdict(kubernetes),
            "output": None,
            "host_key": None,
        }
        ours = pulumi.ResourceOptions(
            additional_secret_outputs=["output", "private_key", "drain"], depends_on=machine.after
        )
        super().__init__(NodeStepProvider(), name, props, opts.merge(ours))

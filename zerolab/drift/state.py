"""What was deployed, read from Pulumi's state."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from pulumi import automation

from zerolab.components import record
from zerolab.errors import UnreachableError
from zerolab.lab.schema import Lab
from zerolab.tools.pulumi import unreadable_stack

Properties = dict[str, Any]

_HISTORY = 50
_SECRET_MARK = "4dabf18193072939515e22adb298388d"


@dataclass(frozen=True)
class Deployed:
    written: Properties
    """The lab, as its file had it."""
    objects: list[Properties]
    vms: dict[str, Properties]
    resources: list[Properties]

    def outputs(self, kind: str) -> list[Properties]:
        return outputs_of(self.resources, kind)

    @property
    def lab(self) -> Lab:
        return Lab.model_validate(self.written)

    @property
    def kubeconfig(self) -> str:
        return str(self.outputs("Crds")[0]["kubeconfig"])

    @property
    def control_plane(self) -> str | None:
        """None for a cluster that is not ours."""
        return self._cluster_values().get("NODE")

    @property
    def kubernetes(self) -> str | None:
        """The version. None for a cluster that is not ours."""
        return self._cluster_values().get("VERSION")

    def _cluster_values(self) -> dict[str, str]:
        steps = (step["values"] for step in self.outputs("NodeStep"))
        return next((values for values in steps if "TRAINING" in values), {})


def outputs_of(resources: list[Properties], kind: str) -> list[Properties]:
    """Of each resource whose type ends so."""
    found = (r for r in resources if r["type"].endswith(f":{kind}"))
    return [_revealed(r.get("outputs", {})) for r in found if not r.get("delete")]


def _revealed(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_revealed, value))
    if not isinstance(value, dict):
        return value
    if _SECRET_MARK in value and "plaintext" in value:
        return _revealed(json.loads(value["plaintext"]))
    return {key: _revealed(inner) for key, inner in value.items()}


def export(stack: automation.Stack) -> Properties:
    try:
        return dict(stack.export_stack().deployment or {})
    except automation.CommandError as error:
        raise unreadable_stack(stack.name, str(error).partition("stderr: ")[2]) from None


def read_deployed(stack: automation.Stack, state: Properties) -> Deployed:
    """Raises unless the state holds one whole deploy, and none is under way."""
    up = f"run `pulumi up -s {stack.name}`"
    resources = state.get("resources") or []
    # First, since the note of an interrupted creation also outlives a destroy.
    if not any(resource.get("custom") for resource in resources) and not _is_locked(stack):
        raise UnreachableError(f"{stack.name} is not deployed", up)
    refuse_if_busy(stack, state)
    begun, done = (
        next((_revealed(r.get("outputs", {})) for r in resources if r["type"] == kind), None)
        for kind in (record.BEGUN, record.DONE)
    )
    if begun is done is None:
        raise UnreachableError(
            "its state has no record of a deploy, as after an upgrade or a partial destroy",
            up,
        )
    if not (begun and done and "mark" in done and begun.get("mark") == done["mark"]):
        raise UnreachableError("its last deploy has not finished, or has failed", f"wait, or {up}")
    content = json.loads(done["record"])
    if content["format_version"] > record.FORMAT_VERSION:
        raise UnreachableError("it was deployed by a later zerolab", "upgrade zerolab here")
    return Deployed(content["lab"], content["objects"], content["vms"], resources)


def refuse_if_busy(stack: automation.Stack, state: Properties) -> None:
    # Pulumi keeps the note of an interrupted creation even after it has made that resource.
    made = {resource["urn"] for resource in state.get("resources") or []}
    pending = any(
        operation["type"] != "creating" or operation["resource"]["urn"] not in made
        for operation in state.get("pending_operations") or []
    )
    if pending or _is_locked(stack):
        raise UnreachableError(
            "a deploy is in progress, or was interrupted",
            f"wait for it; if none is running: `pulumi cancel -s {stack.name}`, then `pulumi up`",
        )


def _is_locked(stack: automation.Stack) -> bool:
    """Pulumi has no command that tells. Other backends show a deploy only in the state."""
    backend = urlsplit(stack.workspace.who_am_i().url or "")
    if backend.scheme != "file":
        return False
    root = (
        Path(stack.workspace.work_dir) / Path(unquote(backend.netloc + backend.path)).expanduser()
    )
    project = stack.workspace.project_settings().name
    folders = (
        root / ".pulumi/locks" / part / stack.name for part in (f"organization/{project}", "")
    )
    return any(any(folder.glob("*.json")) for folder in folders)


def last_was_partial(stack: automation.Stack) -> bool:
    """Whether the record is that of a program which ran, and was not deployed in full."""
    for update in stack.history(page_size=_HISTORY, show_secrets=False):
        settings = {
            key.rpartition(".")[2].lower().removeprefix("pulumi_").replace("_", "-")
            for key, value in update.environment.items()
            if value != "false"
        }
        if update.kind == "update":
            return bool(settings & {"target", "exclude", "target-replace"})
        if "run-program" in settings:
            return True
    return False

"""The check of one stack."""

import base64
import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from pulumi import automation

from zerolab.drift import state
from zerolab.drift.live import look
from zerolab.drift.preview import preview
from zerolab.drift.report import Change, Report, Unknown
from zerolab.drift.state import Deployed
from zerolab.drift.texts import HIDDEN, leaves, shown
from zerolab.drift.workspace import open_stack
from zerolab.errors import UnreachableError, ZerolabError
from zerolab.lab.reader import TOKEN_KEY, read_lab
from zerolab.lab.stack import Stack
from zerolab.plan.cluster.kubernetes import describe_support, is_upgrade_due
from zerolab.proxmox import TOKEN_VARIABLE, ProxmoxApi, clean_token

TIMEOUT_S = 40
# A shorter one would be found inside ordinary words.
_SHORTEST_SECRET = 8

_Entry = TypeVar("_Entry", Change, Unknown)


def check_stack(stack: Stack, timeout_s: float = TIMEOUT_S) -> Report:
    """Never raises: what goes wrong makes the answer `unknown`."""
    report, secrets = Report(), [os.environ.get("PULUMI_CONFIG_PASSPHRASE", "")]
    try:
        _check(stack, timeout_s, report, secrets)
    except Exception as error:
        report.unknown.append(Unknown.of_error("stack", error))
    secrets = [secret for secret in secrets if len(secret) >= _SHORTEST_SECRET]
    for entries in report.changes, report.warnings, report.ignored, report.undeployed:
        entries[:] = [_without(secrets, entry) for entry in entries]
    report.unknown = [_without(secrets, entry) for entry in report.unknown]
    return report


def _check(stack: Stack, timeout_s: float, report: Report, secrets: list[str]) -> None:
    opened = open_stack(stack)
    before = state.export(opened)
    deployed = state.read_deployed(opened, before)
    reading = None
    # The lab is still checked while its file is being edited. The preview says what is wrong.
    with contextlib.suppress(ZerolabError):
        reading = read_lab(stack)
    lab = reading.lab if reading and not reading.problems else None
    has_token = bool(reading and reading.lab and TOKEN_KEY in reading.document.data["config"])
    api = _proxmox(opened, deployed, has_token)
    secrets += _secrets(deployed, api)

    found = look(stack.name, deployed, api, timeout_s)
    report.kubernetes = version = deployed.kubernetes
    if version and deployed.lab.sandbox is None and is_upgrade_due(version):
        found.warnings.append(Change("kubernetes", "support", "current", describe_support(version)))
    patterns = (lab or deployed.lab).drift.ignore
    report.ignored = [c for c in found.changes + found.warnings if _matches(c, patterns)]
    report.changes = [change for change in found.changes if change not in report.ignored]
    report.warnings = [change for change in found.warnings if change not in report.ignored]
    report.unknown = found.unknown
    if reading and lab and lab != deployed.lab.model_copy(update={"drift": lab.drift}):
        edits = leaves("", deployed.written, reading.written)
        report.undeployed = [Change(stack.label, *edit) for edit in edits]
    report.cautions = list(dict.fromkeys(c.caution for c in report.changes if c.caution))

    if report.status != "clean":
        _refuse_if_overtaken(opened, before, report)
    if report.changes and state.last_was_partial(opened):
        message = "after a --target, --exclude or --run-program, these may not be deployed yet"
        report.unknown.append(Unknown("stack", message, f"run `pulumi up -s {stack.name}`"))
    # Until a VM's commands have been run, a preview would fail, or tell of what will not happen.
    by_hand = any(c.commands for c in report.changes if c.resource.startswith(("vm/", "mapping/")))
    if not report.unknown and not by_hand:
        try:
            preview(opened, stack, api, report)
        except ZerolabError as error:
            reason = shown("", error.message)
            report.warnings.append(Change(stack.label, "pulumi preview", "passes", reason))


def _refuse_if_overtaken(
    opened: automation.Stack, before: state.Properties, report: Report
) -> None:
    """What a deploy did in the meantime is not drift."""
    try:
        if (after := state.export(opened)) != before:
            raise UnreachableError("its state changed during the check", "check again")
        state.refuse_if_busy(opened, after)
    except UnreachableError:
        report.changes, report.cautions = [], []
        raise


def _proxmox(opened: automation.Stack, deployed: Deployed, has_token: bool) -> ProxmoxApi | None:
    """With the token that `pulumi up` would take, or else the one that it last took."""
    if not deployed.vms:
        return None
    api = ProxmoxApi(**deployed.outputs("VmClaim")[0]["api"])
    token = opened.get_config(TOKEN_KEY).value if has_token else os.environ.get(TOKEN_VARIABLE)
    return replace(api, token=clean_token(token)) if token else api


def _matches(change: Change, patterns: list[str]) -> bool:
    """Not `fnmatch`, to which the brackets in a field's name would mean something."""
    rules = (".*".join(map(re.escape, pattern.split("*"))) for pattern in patterns)
    return any(re.fullmatch(rule, f"{change.resource} {change.field}") for rule in rules)


def _secrets(deployed: Deployed, api: ProxmoxApi | None) -> Iterator[str]:
    tokens = [claim["api"]["token"] for claim in deployed.outputs("VmClaim")[:1]]
    yield from (token.rpartition("=")[2] for token in [*tokens, api.token if api else ""])
    for manifest in deployed.objects:
        for encoded in manifest.get("data", {}).values() if manifest["kind"] == "Secret" else ():
            yield from (encoded, base64.b64decode(encoded).decode())


def _without(secrets: list[str], entry: _Entry) -> _Entry:
    def clean(value: object) -> object:
        for secret in secrets:
            value = value.replace(secret, HIDDEN) if isinstance(value, str) else value
        return value

    return replace(entry, **{key: clean(value) for key, value in vars(entry).items()})  # type: ignore[arg-type]

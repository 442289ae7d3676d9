"""Patches one machine of a deployed lab: drain, upgrade, reboot, verify, resume."""

import secrets
from collections.abc import Callable

from zerolab.checks import Check, exit_code
from zerolab.components.node_step import Properties, apply_step
from zerolab.components.remote.ssh import SCRIPTS
from zerolab.drift import state
from zerolab.drift.workspace import open_stack
from zerolab.errors import UnreachableError, ZerolabError
from zerolab.jobs.backends.cluster.maintenance import end_maintenance
from zerolab.kube import Kube
from zerolab.lab.stack import Stack
from zerolab.plan.planner import Plan
from zerolab.verify.checks import run_checks

_BACK_S = 900


def _script(name: str) -> str:
    return (SCRIPTS / name).read_text("utf-8")


def _steps_of(stack: Stack, node: str) -> dict[str, Properties]:
    """Those that this needs, by their script. Works also after a deploy that has failed."""
    opened = open_stack(stack)
    state.refuse_if_busy(opened, exported := state.export(opened))
    steps = state.outputs_of(exported.get("resources") or [], "NodeStep")
    own = {step["script"]: step for step in steps if step["values"]["NODE"] == node}
    names = ("firewall.sh", "install-nvidia.sh", "prepare-node.sh")
    found = {name: own[_script(name)] for name in names if _script(name) in own}
    has_cards = any("TOOLKIT" in step["values"] for step in own.values())
    if "firewall.sh" not in found or has_cards != ("install-nvidia.sh" in found):
        message = f"{node} has not been deployed by this version of zerolab"
        raise ZerolabError(message, f"run `pulumi up -s {stack.name}` first")
    return found


def update_node(
    stack: Stack,
    plan: Plan,
    kube: Kube,
    node: str,
    drain: Callable[[], None],
    say: Callable[[str], object],
) -> list[Check]:
    """The node stays in maintenance unless all checks pass."""
    steps = _steps_of(stack, node)
    try:
        drain()
    except UnreachableError as error:
        say(f"Going on without a drain: {error.message}")
    say(f"Upgrading the packages of {node}, and rebooting it")
    driver = steps.get("install-nvidia.sh", {}).get("values", {})
    values = {key: driver.get(key, "") for key in ("DRIVER", "FLAVOUR")}
    values |= {"NODE": node, "UPDATE": secrets.token_hex(8)}
    changes = apply_step(steps["firewall.sh"], script=_script("update-node.sh"), values=values)
    say(changes.strip() or "No package was newer")
    # They hold the new packages, count the GPUs, and note the versions for the drift check.
    for step in steps.values():
        apply_step(step, values={**step["values"], "DRAINED": "true"})
    say("Verifying the lab")
    checks = run_checks(kube, plan, _BACK_S, after_update=True)
    if not exit_code(checks):
        end_maintenance(kube, node)
    return checks

"""zerolab node"""

import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from zerolab.cli.output import (
    JsonOption,
    StackArgument,
    duration_of,
    err,
    out,
    print_json,
    report_checks,
)
from zerolab.errors import UsageError
from zerolab.lab.stack import find_stack
from zerolab.plan.load import load_plan
from zerolab.plan.planner import Plan

if TYPE_CHECKING:
    from zerolab.kube import Kube

NodeArgument = Annotated[str, typer.Argument(metavar="NODE", help="A node's name.")]
NowOption = Annotated[
    bool, typer.Option("--now", help="Have jobs save a checkpoint, and put them back in the queue.")
]
TimeoutOption = Annotated[
    str | None,
    typer.Option(help="How long jobs get to end (default 1h), or with --now to save (10m)."),
]


def drain(
    stack: StackArgument,
    node: NodeArgument,
    now: NowOption = False,
    timeout: TimeoutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Put a node in maintenance, and wait until no job runs on it."""
    from zerolab.jobs.backends.cluster.connect import connect

    plan = load_plan(found := find_stack(stack))
    _drainer(kube := connect(found), plan, node, now, timeout)()
    _report(kube, as_json)
    err.print(f"To end it: {shlex.join(['zerolab', 'node', 'resume', stack, node])}")


def resume(stack: StackArgument, node: NodeArgument, as_json: JsonOption = False) -> None:
    """End a node's maintenance, and let the jobs that wait for it go on."""
    from zerolab.jobs.backends.cluster.connect import connect
    from zerolab.jobs.backends.cluster.maintenance import resume_node

    resume_node(kube := connect(find_stack(stack)), node)
    _report(kube, as_json)


def update(
    stack: StackArgument,
    node: NodeArgument,
    now: NowOption = False,
    timeout: TimeoutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Drain a node, patch its OS, kernel, containerd and driver, reboot, verify and resume it."""
    from zerolab.checks import exit_code
    from zerolab.jobs.backends.cluster.connect import connect
    from zerolab.node_update import update_node

    plan = load_plan(found := find_stack(stack))
    if plan.source == "kubeconfig":
        raise UsageError(
            "the machines of a cluster that exists already are not zerolab's to patch",
            "use `zerolab node drain`, patch the machine, and then `zerolab node resume`",
        )
    drainer = _drainer(kube := connect(found), plan, node, now, timeout)
    checks = update_node(found, plan, kube, node, drainer, err.print)
    err.print(f"{node} stays in maintenance." if exit_code(checks) else f"{node} is updated.")
    report_checks(checks, as_json)


def _drainer(
    kube: "Kube", plan: Plan, node: str, now: bool, timeout: str | None
) -> Callable[[], None]:
    from zerolab.jobs.backends.base import SAVE_S
    from zerolab.jobs.backends.cluster.drain import FINISH_S, Drain
    from zerolab.jobs.backends.cluster.maintenance import nodes_to_drain

    seconds = duration_of("--timeout", timeout) if timeout else SAVE_S if now else FINISH_S
    nodes = nodes_to_drain(kube, plan, node)
    if node == plan.storage.node:
        err.print(f"{node} serves /shared, which every job needs, so all nodes are drained.")
    drain = Drain(kube, nodes, node, err.print)
    return lambda: (drain.now if now else drain.when_finished)(seconds)


def _report(kube: "Kube", as_json: bool) -> None:
    from zerolab.jobs.backends.cluster.maintenance import describe, in_maintenance

    nodes = in_maintenance(kube)
    if as_json:
        print_json({"ok": True, "maintenance": nodes})
    else:
        out.print(f"{describe(nodes)}." if nodes else "Every node is out of maintenance.")

"""What `shell` and `notebook` share: their options, and the way to a pod."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from zerolab.cli.following import log_command, while_running
from zerolab.cli.output import duration_of, err, transfer_progress
from zerolab.lab.stack import Stack
from zerolab.lab.units import format_duration
from zerolab.training.contract.jobs import Shell

if TYPE_CHECKING:
    from zerolab.jobs.shells import Asked
    from zerolab.jobs.submissions import Ref
    from zerolab.jobs.target import Target

CTRL_C = 130

GpusOption = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="On one node. Default: one.")
]
TimeOption = Annotated[
    str | None,
    typer.Option(metavar="T", help="After which it ends. Default: 8h, and 1h for a command."),
]
IdleOption = Annotated[
    str | None, typer.Option(metavar="T", help="It ends after so long unused. Default: 30m.")
]
NewOption = Annotated[bool, typer.Option("--new", help="Start another, though one is open.")]


def seconds_of(option: str, written: str | None) -> int | None:
    return None if written is None else duration_of(option, written)


def find_or_submit(target: "Target", asked: "Asked", new: bool) -> "tuple[Ref, Shell, bool]":
    """Also returns whether it is new."""
    from zerolab.jobs import shells
    from zerolab.jobs.backends.cluster.submit import read_limits, submit_run

    with target.open() as backend:
        found = [] if new else shells.open_ones(backend)
        user = backend.user
    for ref, job in found:
        if asked.is_met_by(job):
            return ref, job, False
    for ref, job in found:
        if job.notebook == asked.notebook:
            err.print(f"Note: your {ref.run} {ref.id} has other options, and stays open.")
    limits, place = read_limits(target.kube), Stack(target.lab or "", Path("shell"), Path())
    contract = shells.plan_shell(limits, user, asked)
    with transfer_progress() as progress:
        return submit_run(target.kube, place, contract, limits, progress), contract.run, True


def wait_for_pod(target: "Target", ref: "Ref") -> str:
    from zerolab.jobs.backends.cluster.pod_states import only_pod
    from zerolab.jobs.backends.cluster.submit import follow

    running = while_running(follow(target.kube, ref), ref.run, log_command(target, ref))
    return next(filter(None, (only_pod(target.kube, ref) for _ in running)))


def terms(job: Shell) -> str:
    idle = f", or until it has been idle for {format_duration(job.idle_s)}" if job.idle_s else ""
    return f"for at most {format_duration(job.time_limit_s or 0)}{idle}"

"""zerolab status"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from zerolab.cli.output import (
    HereOption,
    JsonOption,
    RunsFolderOption,
    TargetArgument,
    duration,
    loss_text,
    out,
    print_json,
    print_table,
    table,
)
from zerolab.plan.cluster.resources import GPU

if TYPE_CHECKING:
    from zerolab.jobs.backends.cluster.queue import Entry
    from zerolab.jobs.submissions import State

_QUOTA = {
    f"requests.{GPU}": "GPUs",
    "requests.cpu": "CPU",
    "requests.memory": "memory",
    "pods": "pods",
}


def status(
    stack: TargetArgument = None,
    which: Annotated[
        str | None, typer.Argument(metavar="RUN", help="A run, or a submission's id.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many of the newest to list.")] = 20,
    here: HereOption = False,
    output: RunsFolderOption = None,
    as_json: JsonOption = False,
) -> None:
    """List submissions, who runs what, who waits and why, and what is used of the quota."""
    from zerolab.jobs.backends.cluster.maintenance import in_maintenance
    from zerolab.jobs.backends.cluster.queue import read_queue, read_quota
    from zerolab.jobs.submissions import user_of
    from zerolab.jobs.target import find_target

    target = find_target(stack, which, here, output)
    with target.open() as backend:
        refs = backend.submissions(target.which)[-limit:]
        states = [(backend.look(ref), user_of(backend.files, ref)) for ref in refs]
        room = None if here else backend.files.room()
    queue = [] if here else read_queue(target.kube)
    quota = {"used": {}, "hard": {}} if here else read_quota(target.kube)
    maintenance = {} if here else in_maintenance(target.kube)
    if as_json:
        submissions = [{**state.as_json(), "user": user} for state, user in states]
        lab = {"queue": list(map(asdict, queue)), "quota": quota, "maintenance": maintenance}
        lab["storage"] = asdict(room) if room else {}
        print_json({"submissions": submissions, **lab})
        return
    _print_submissions(states)
    if here:
        return
    if queue:
        _print_queue(queue)
    used, hard = quota["used"], quota["hard"]
    shown = (key for key in _QUOTA if hard.get(key, "0") != "0")
    amounts = (f"{used.get(key, 0)} of {hard[key]} {_QUOTA[key]}" for key in shown)
    out.print(f"\nQuota in use: {', '.join(amounts)}")
    if room:
        whose = "Your share of /shared" if room.is_of_the_limit else "/shared"
        full = 1 - room.free_bytes / room.size_bytes
        out.print(f"{whose} is {full:.0%} full: {decimal(room.free_bytes)} is free")
    for node, since in maintenance.items():
        out.print(f"{node} is in maintenance since {since}, and starts no job.")


def _print_submissions(states: "list[tuple[State, str]]") -> None:
    if not states:
        out.print("Nothing has been submitted.")
        return
    rows = table("Run", "Submission", "Status", "Step", "Loss", "Held-out", "User", "")
    for state, user in states:
        last = state.last
        left = f"{duration(state.seconds_left)} left" if state.seconds_left else ""
        rows.add_row(
            state.ref.run,
            state.ref.id,
            "queued" if state.queued else state.status,
            f"{last['step']}/{last['total_steps']}" if last else "-",
            loss_text(last),
            _held_out(state),
            user,
            "" if state.queued else (state.message or left).partition("\n")[0],
        )
    print_table(rows)


def _print_queue(queue: "list[Entry]") -> None:
    out.print()
    rows = table("Queue", "User", "Job", "GPUs", "Priority", "")
    for entry in queue:
        place = f"waiting, {entry.position}" if entry.position else "running"
        rows.add_row(
            place, entry.user or "-", entry.job, str(entry.gpus), entry.priority, entry.why
        )
    print_table(rows)


def _held_out(state: "State") -> str:
    is_earlier = state.exported_step not in (None, state.last.get("step"))
    return loss_text({"loss": state.held_out_loss}) + f" at {state.exported_step}" * is_earlier

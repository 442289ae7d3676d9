"""zerolab status"""

from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from zerolab.cli.output import (
    HereOption,
    JsonOption,
    RunsFolderOption,
    TargetArgument,
    clock,
    duration,
    loss_text,
    out,
    print_json,
    print_table,
    table,
)
from zerolab.lab.stack import stack_named
from zerolab.lab.units import GIB
from zerolab.tools import pulumi

if TYPE_CHECKING:
    from zerolab.jobs.overview import Overview
    from zerolab.jobs.submissions import State
    from zerolab.kube import Object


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
    """List submissions, who runs what, who waits and why, and who holds each card."""
    if stack and not here and stack_named(stack).file.is_file():
        pulumi.ask_for_outputs_early(stack_named(stack))
    from zerolab.jobs.overview import read_overview
    from zerolab.jobs.target import find_target

    target = find_target(stack, which, here, output)
    with target.open() as backend:
        lab = read_overview(backend, backend.submissions(target.which)[-limit:])
    if as_json:
        print_json(
            {
                "submissions": [{**s.as_json(), "user": user} for s, user in lab.submissions],
                "queue": [{**asdict(e), "status": lab.status_of(e)} for e in lab.load.queue],
                "quota": lab.load.quota,
                "nodes": lab.load.nodes,
                "maintenance": lab.maintenance,
                "storage": asdict(lab.room) if lab.room else {},
            }
        )
        return
    _print_submissions(lab.submissions)
    if here:
        return
    if lab.load.queue:
        _print_queue(lab)
    _print_nodes(lab.load.nodes)
    amounts = (f"{used} of {hard} {noun}" for used, hard, noun in lab.quota_in_use)
    out.print(f"\nQuota in use: {', '.join(amounts)}")
    if room := lab.room:
        whose = "Your share of /shared" if room.is_of_the_limit else "/shared"
        full = 1 - room.free_bytes / room.size_bytes
        out.print(f"{whose} is {full:.0%} full: {decimal(room.free_bytes)} is free")
    for node, since in lab.maintenance.items():
        out.print(f"{node} is in maintenance since {since}, and starts no job.")


def _print_submissions(states: "list[tuple[State, str]]") -> None:
    if not states:
        out.print("Nothing has been submitted.")
        return
    headings = ("Run", "Submission", "Status", "Step", "Loss", "Held-out", "User")
    rows = table(*headings, "Waited", "Elapsed", "")
    for state, user in states:
        last, restarts = state.last, len(state.restarts)
        left = f"{duration(state.seconds_left)} left" if state.seconds_left else ""
        remarks = ["" if state.status == "queued" else (state.message or left).partition("\n")[0]]
        remarks += [f"{restarts} restart{'s' * (restarts > 1)}"] * bool(restarts)
        rows.add_row(
            state.ref.run,
            state.ref.id,
            state.status,
            f"{last['step']}/{last['total_steps']}" if last else "-",
            loss_text(last),
            _held_out(state),
            user,
            *("-" if time is None else duration(time) for time in state.waited_and_elapsed_s),
            "; ".join(filter(None, remarks)),
        )
    print_table(rows)


def _print_queue(lab: "Overview") -> None:
    out.print()
    rows = table("Queue", "Status", "User", "Job", "GPUs", "Priority", "May start", "")
    for entry in lab.load.queue:
        start = entry.estimated_start
        rows.add_row(
            str(entry.position or "-"),
            lab.status_of(entry),
            entry.user or "-",
            entry.job,
            str(entry.gpus),
            entry.priority,
            clock(datetime.fromisoformat(start).timestamp()) if start else "-",
            entry.why,
        )
    print_table(rows)


def _print_nodes(nodes: "list[Object]") -> None:
    if not nodes:
        return
    out.print()
    has_cards = any(node["cards"] for node in nodes)
    rows = table(
        "Node", *(("Card", "Held by", "Busy", "Memory") if has_cards else ("CPU", "Held by"))
    )
    for node in nodes:
        name = node["name"] + " (down)" * (not node["ready"])
        if not has_cards:
            cpu = f"{node['cpu_held']:g} of {node['cpu']:g}"
            rows.add_row(name, cpu, ", ".join(node["users"]) or "-")
        for card in node["cards"]:
            busy, memory = card["busy_percent"], card["memory_used_bytes"]
            rows.add_row(
                name,
                f"{card['index']} {card['model'] or ''}",
                f"{card['user']}: {card['job']}" if card["user"] else "free",
                "-" if busy is None else f"{busy}%",
                "-" if memory is None else f"{memory / GIB:.1f} GiB",
            )
    print_table(rows)


def _held_out(state: "State") -> str:
    is_earlier = state.exported_step not in (None, state.last.get("step"))
    return loss_text({"loss": state.held_out_loss}) + f" at {state.exported_step}" * is_earlier

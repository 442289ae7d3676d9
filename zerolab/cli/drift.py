"""zerolab drift"""

import os
import re
import shlex
from enum import StrEnum
from typing import Annotated

import typer

from zerolab.cli.output import JsonOption, err, out, print_json
from zerolab.errors import UnreachableError, UsageError
from zerolab.lab.stack import Stack, all_stacks, current_project, find_stack

Stacks = Annotated[
    list[str] | None, typer.Argument(metavar="STACK...", help="Stacks' names, or their files.")
]
All = Annotated[bool, typer.Option("--all", help="Every stack file of this project.")]
Notify = Annotated[
    list[str] | None,
    typer.Option(
        metavar="URL",
        envvar="ZEROLAB_NOTIFY",
        help="An Apprise address, which is told when the answer changes. May be repeated.",
    ),
]
Heartbeat = Annotated[
    str | None,
    typer.Option(metavar="URL", envvar="ZEROLAB_HEARTBEAT", help="Is fetched after each check."),
]
_STYLES = {"clean": "green", "drifted": "red", "unknown": "yellow"}


class Form(StrEnum):
    CRON = "cron"
    GITHUB = "github"


def _stacks(names: list[str] | None, everything: bool) -> list[Stack]:
    if bool(names) == everything:
        raise UsageError(
            "name the stacks, or pass --all",
            "a stack is named after its file, stacks/Pulumi.NAME.yaml",
        )
    stacks = list(dict.fromkeys(map(find_stack, names))) if names else all_stacks()
    if len({stack.name for stack in stacks}) < len(stacks):
        raise UsageError("two of those stacks have one name", "check them one at a time")
    return stacks


def drift(
    stacks: Stacks = None,
    everything: All = False,
    notify: Notify = None,
    heartbeat: Heartbeat = None,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds to wait for a lab's parts.")] = 40,
    as_json: JsonOption = False,
) -> None:
    """Compare labs with what was deployed. Changes nothing. See also `drift schedule`."""
    from zerolab.drift import describe, last
    from zerolab.drift.check import check_stack
    from zerolab.drift.notify import announce, check_addresses
    from zerolab.drift.report import EXIT_CODES

    found = _stacks(stacks, everything)
    check_addresses(notify or [], heartbeat)
    reports = {}
    for stack in found:
        report = reports[stack] = check_stack(stack, timeout)
        last.keep(stack, report)
        if not as_json:
            out.print(describe.headline(stack.name, report), style=_STYLES[report.status])
            for line in describe.details(stack.name, report):
                out.print(f"  {line}")
    code = max(EXIT_CODES[report.status] for report in reports.values())
    if as_json:
        described = {s.name: describe.as_json(s.name, report) for s, report in reports.items()}
        print_json({"ok": not code, "stacks": described})
    for failure in announce(reports, notify or [], heartbeat):
        err.print(failure)
    raise typer.Exit(code)


def schedule(
    stacks: Stacks = None,
    everything: All = False,
    at: Annotated[str, typer.Option(metavar="HH:MM", help="The time of day.")] = "03:00",
    notify: Notify = None,
    heartbeat: Heartbeat = None,
    form: Annotated[
        Form | None,
        typer.Option("--print", help="Print that, and install no timer. cron's script is written."),
    ] = None,
    test: Annotated[bool, typer.Option("--test", help="First send a test message.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the schedule.")] = False,
) -> None:
    """Install or remove a systemd timer for the check, or print a cron line or a CI workflow."""
    from zerolab.drift.notify import check_addresses, send
    from zerolab.drift.schedule import Schedule, systemctl_words

    if remove:
        project = find_stack(stacks[0]).project if stacks else current_project()
        removed = Schedule(project, []).remove()
        out.print("The schedule is removed." if removed else f"{project} has no schedule.")
        return
    found, urls = _stacks(stacks, everything), notify or []
    if not (time := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)", at.strip())):
        raise UsageError(f"--at: {at} is not a time of day", "write it like 03:00 or 23:30")
    check_addresses(urls, heartbeat)
    for number, url in enumerate(urls if test else (), 1):
        if not send(url, "test", "Messages about drift will arrive here."):
            raise UnreachableError(f"the test message did not reach address {number}")
    job = Schedule(found[0].project, found if stacks else [], int(time[1]), int(time[2]))
    if form is Form.GITHUB:
        print(job.workflow(), end="")
        return
    if form is Form.CRON:
        job.write_script(urls, heartbeat)
        print(job.cron_line())
    else:
        job.install(urls, heartbeat)
        out.print(f"The check runs every day at {at.strip()}. To run it now:")
        out.print(f"  {shlex.join([*systemctl_words(), 'start', job.name])}")
        if os.geteuid():
            out.print("So that it also runs while you are logged out:\n  loginctl enable-linger")
    err.print(f"Its settings, secrets among them, are in {job.script}, which only you can read.")
    if not urls:
        err.print("Without --notify, nobody is told of what it finds.")

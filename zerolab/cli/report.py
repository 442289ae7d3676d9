"""zerolab report"""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from zerolab.cli.output import JsonOption, LabArgument, err, out, print_json
from zerolab.errors import UsageError
from zerolab.lab.stack import Stack, find_stack

if TYPE_CHECKING:
    from zerolab.jobs.history import History
    from zerolab.jobs.submissions import State


def report(
    stack: LabArgument,
    which: Annotated[
        str | None,
        typer.Argument(
            metavar="RUN",
            help="A run, a submission's id or, with --here, its folder. Default: the newest.",
        ),
    ] = None,
    here: Annotated[bool, typer.Option("--here", help="Read runs/ on this computer.")] = False,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: <run>-<submission>.html.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write one HTML page with a submission's loss, speed, balance and memory."""
    from zerolab.report.page import render, summary

    if output and not output.parent.is_dir():
        raise UsageError(f"--output: there is no folder {output.parent}", "create it first")
    state, history = _read_here(find_stack(stack), which) if here else _read_on_lab(stack, which)
    file = output or Path()
    if file.is_dir():
        file /= f"{state.ref.run}-{state.ref.id}.html"
    file.write_text(render(state, history), encoding="utf-8", errors="replace")
    figures = summary(state, history)
    if as_json:
        print_json({**figures, "report_path": str(file.absolute())})
        return
    for note in history.unreadable:
        err.print(f"Note: {note}")
    steps = f", {figures['steps']} steps" if history.has_steps else "; its log has the rest"
    out.print(f"{state.ref.run} {state.ref.id}: {state.status}{steps}.")
    out.print(f"Report: {file}")


def _read_here(stack: Stack, which: str | None) -> "tuple[State, History]":
    from zerolab.jobs import here
    from zerolab.jobs.history import find_here, read_history
    from zerolab.training.contract.folder import RESULT_FILE

    ref = find_here(here.runs_folder(stack, None), which)
    try:
        state = here.state_here(ref)
    except ValueError:
        message = f"{ref.folder}/{RESULT_FILE} is damaged"
        raise UsageError(message, "remove it to see the rest") from None
    history = read_history(Path(ref.folder))
    if state.ended or (history.contract and history.contract.run.pods):  # or a copy from the lab
        return state, history
    with contextlib.suppress(OSError):  # a folder that is only to be read has no lock to try
        # The state again, since the run may have ended in the usual way meanwhile.
        if here.has_ended(ref) and not (state := here.state_here(ref)).ended:
            message = "It left no result: `zerolab train` was killed, or the computer went down."
            state = replace(state, status="stopped", message=message)
    return state, history


def _read_on_lab(stack: str, which: str | None) -> "tuple[State, History]":
    from zerolab.jobs.connect import reach, whoami
    from zerolab.jobs.files import open_files
    from zerolab.jobs.history import fetch_history
    from zerolab.jobs.submissions import find_submission, look

    kube = reach(stack)
    with open_files(kube) as files:
        ref = find_submission(files, which, whoami(kube))
        return look(kube, files, ref), fetch_history(files, ref)

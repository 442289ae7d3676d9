"""zerolab report"""

from pathlib import Path
from typing import Annotated

import typer

from zerolab.cli.output import HereOption, JsonOption, TargetArgument, err, out, print_json
from zerolab.errors import UsageError


def report(
    stack: TargetArgument = None,
    which: Annotated[
        str | None,
        typer.Argument(
            metavar="RUN",
            help="A run, a submission's id or, with --here, its folder. Default: the newest.",
        ),
    ] = None,
    here: HereOption = False,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: <run>-<submission>.html.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write one HTML page with a submission's loss, speed, balance and memory."""
    from zerolab.jobs.history import fetch_history
    from zerolab.jobs.target import find_target
    from zerolab.report.page import render, summary

    if output and not output.parent.is_dir():
        raise UsageError(f"--output: there is no folder {output.parent}", "create it first")
    target = find_target(stack, which, here)
    with target.open() as backend:
        ref = backend.newest(target.which)
        state, history = backend.look(ref), fetch_history(backend.files, ref)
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

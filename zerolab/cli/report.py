"""zerolab report"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from zerolab.cli.output import (
    HereOption,
    JsonOption,
    TargetArgument,
    err,
    loss_text,
    out,
    print_json,
    print_table,
    table,
)
from zerolab.errors import UsageError

if TYPE_CHECKING:
    from zerolab.jobs.history import History
    from zerolab.jobs.submissions import State


def report(
    stack: TargetArgument = None,
    which: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RUN...",
            help="Runs, a sweep, submissions' ids or, with --here, their folders. Default: the "
            "newest.",
        ),
    ] = None,
    here: HereOption = False,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: <run>-<submission>.html.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write one HTML page: a submission's loss, speed, balance and memory, or several compared."""
    from zerolab.jobs.history import fetch_history
    from zerolab.jobs.target import find_targets

    if output and not output.parent.is_dir():
        raise UsageError(f"--output: there is no folder {output.parent}", "create it first")
    found = {}
    for target in find_targets([*filter(None, [stack]), *(which or ())], here):
        with target.open() as backend:
            for ref in backend.newest_of_each(target.which):
                found[ref.folder] = backend.look(ref), fetch_history(backend.files, ref)
    if len(submissions := list(found.values())) > 1:
        _compare(submissions, output, as_json)
    else:
        _report(*submissions[0], output, as_json)


def _write(page: str, output: Path | None, name: str) -> Path:
    if (file := output or Path()).is_dir():
        file /= f"{name}.html"
    file.write_text(page, encoding="utf-8", errors="replace")
    return file


def _report(state: "State", history: "History", output: Path | None, as_json: bool) -> None:
    from zerolab.report.page import render, summary

    file = _write(render(state, history), output, f"{state.ref.run}-{state.ref.id}")
    figures = summary(state, history)
    if as_json:
        print_json({**figures, "report_path": str(file.absolute())})
        return
    for note in history.unreadable:
        err.print(f"Note: {note}")
    steps = f", {figures['steps']} steps" if history.has_steps else "; its log has the rest"
    out.print(f"{state.ref.run} {state.ref.id}: {state.status}{steps}.")
    out.print(f"Report: {file}")


def _compare(
    submissions: "list[tuple[State, History]]", output: Path | None, as_json: bool
) -> None:
    from zerolab.report import comparison

    runs, first = comparison.compared(submissions), submissions[0][0].ref
    file = _write(
        comparison.render(runs), output, f"{first.run}-{first.id}-and-{len(runs) - 1}-more"
    )
    differences = comparison.differences(runs)
    if as_json:
        each = [run.totals for run in runs]
        print_json({"runs": each, "differences": differences, "report_path": str(file.absolute())})
        return
    rows = table("", *(run.label for run in runs))
    rows.add_row("Status", *(run.totals["status"] for run in runs))
    rows.add_row("Loss", *(loss_text(run.totals) for run in runs))
    rows.add_row("Held-out loss", *(loss_text({"loss": r.totals["held_out_loss"]}) for r in runs))
    for name, values in differences.items():
        rows.add_row(name, *(value or "-" for value in values))
    print_table(rows)
    if caveat := comparison.caveat(runs):
        out.print(caveat)
    out.print(f"Report: {file}")

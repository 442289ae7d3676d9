"""zerolab checkpoints"""

import sys
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from zerolab.cli.output import (
    HereOption,
    JsonOption,
    RunsFolderOption,
    TargetArgument,
    duration_of,
    out,
    print_json,
    print_table,
    table,
)
from zerolab.errors import UsageError

if TYPE_CHECKING:
    from zerolab.jobs.checkpoints import Checkpoint


def checkpoints(
    stack: TargetArgument = None,
    which: Annotated[
        str | None, typer.Argument(metavar="RUN", help="A run, or a submission's id.")
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Delete those that nothing needs, after asking.")
    ] = False,
    older_than: Annotated[
        str | None, typer.Option(metavar="T", help="With --prune: only those older than, say, 30d.")
    ] = None,
    resumable: Annotated[
        bool, typer.Option("--resumable", help="With --prune: also those that --resume would use.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="With --prune: do not ask.")] = False,
    here: HereOption = False,
    output: RunsFolderOption = None,
    as_json: JsonOption = False,
) -> None:
    """List checkpoints by size, or prune them. Models and logs always stay."""
    from zerolab.jobs.checkpoints import list_checkpoints, prunable
    from zerolab.jobs.target import find_target

    if not prune and (older_than or resumable or yes):
        raise UsageError("--older-than, --resumable and --yes go with --prune")
    age_s = duration_of("--older-than", older_than) if older_than else 0
    target = find_target(stack, which, here, output)

    def look() -> "list[Checkpoint]":
        with target.open() as backend:
            found = list_checkpoints(backend, target.which)
            return prunable(found, backend.user, age_s, resumable) if prune else found

    found, deleted = look(), []
    if not as_json:
        place = f"in {target.runs_folder}" if here else "on /shared"
        _print(found, "to prune" if prune else place)
    if prune and found:
        if not yes:
            if as_json or not sys.stdin.isatty():
                raise UsageError("nothing was deleted", "add --yes")
            typer.confirm("Delete them?", abort=True)
        # Again, since a run may have been resumed from one meanwhile.
        deleted = [checkpoint for checkpoint in look() if checkpoint in found]
        with target.open() as backend:
            for checkpoint in deleted:
                backend.files.ask("remove", path=checkpoint.path)
    if as_json:
        paths = [checkpoint.path for checkpoint in deleted]
        print_json({"checkpoints": list(map(asdict, found)), "deleted": paths})
    elif deleted:
        out.print(f"Deleted {len(deleted)}, and freed {_total(deleted)}.")


def _total(found: "list[Checkpoint]") -> str:
    return decimal(sum(checkpoint.size_bytes for checkpoint in found))


def _print(found: "list[Checkpoint]", where: str) -> None:
    if not found:
        out.print(f"There are no checkpoints {where}.")
        return
    rows = table("Size", "Saved", "User", "Run", "Submission", "Step", "Needed")
    for one in found:
        saved = time.strftime("%Y-%m-%d %H:%M", time.localtime(one.modified))
        step = "unfinished" if one.step is None else str(one.step)
        rows.add_row(_total([one]), saved, one.user, one.run, one.submission, step, one.needed)
    print_table(rows)
    out.print(f"{len(found)} {where}: {_total(found)}")

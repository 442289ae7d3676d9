"""zerolab put, get and ls"""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from zerolab.cli.output import (
    ForceOption,
    JsonOption,
    LabArgument,
    out,
    print_json,
    print_table,
    table,
    transfer_progress,
)
from zerolab.errors import UsageError
from zerolab.lab.stack import SHARED

_SHARED_PATH = "A path under /shared."


def put(
    stack: LabArgument,
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="A file or a folder here.")],
    target: Annotated[str, typer.Argument(metavar="TARGET", help=_SHARED_PATH)] = f"{SHARED}/data/",
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Copy a file or a folder to the lab's storage."""
    from zerolab.jobs.backends.cluster.connect import open_files, reach
    from zerolab.jobs.storage import transfer

    with open_files(reach(stack)) as files, transfer_progress() as progress:
        written = transfer.put(files, source, target, force, progress)
    _report(written, as_json)


def get(
    stack: LabArgument,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_SHARED_PATH)],
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A path here.")] = ".",
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Copy a file or a folder from the lab's storage."""
    from zerolab.jobs.backends.cluster.connect import open_files, reach
    from zerolab.jobs.storage import transfer

    with open_files(reach(stack)) as files, transfer_progress() as progress:
        written = transfer.get(files, source, target, force, progress)
    _report([str(file) for file in written], as_json)


def ls(
    stack: LabArgument,
    path: Annotated[str, typer.Argument(metavar="PATH", help=_SHARED_PATH)] = SHARED,
    as_json: JsonOption = False,
) -> None:
    """List a folder of the lab's storage."""
    from zerolab.jobs.backends.cluster.connect import open_files, reach
    from zerolab.jobs.storage.files import shared_path

    path = shared_path(path)
    with open_files(reach(stack)) as files:
        if not (top := files.stat(path)):
            raise UsageError(f"{path} does not exist")
        entries = files.listing(path) if top.folder else [top]
    if as_json:
        print_json({"path": path, "entries": [asdict(entry) for entry in entries]})
        return
    rows = table("", "", "")
    for entry in entries:
        modified = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.modified))
        rows.add_row(
            modified, "" if entry.folder else f"{entry.size:,}", entry.name + "/" * entry.folder
        )
    print_table(rows)


def _report(written: list[str], as_json: bool) -> None:
    if as_json:
        print_json({"files": written})
    else:
        out.print("\n".join(written) or "There were no files to copy.")

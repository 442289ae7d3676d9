"""zerolab put, get, ls, rm and share"""

import posixpath
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from zerolab.cli.output import (
    ForceOption,
    JsonOption,
    LabArgument,
    err,
    out,
    print_json,
    print_table,
    table,
    transfer_progress,
)
from zerolab.errors import UsageError, ZerolabError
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
    from zerolab.jobs.backends.cluster.backend import open_cluster
    from zerolab.jobs.backends.cluster.connect import reach
    from zerolab.jobs.removal import require_unneeded
    from zerolab.jobs.storage import transfer

    with open_cluster(reach(stack)) as backend, transfer_progress() as progress:
        written = transfer.put(
            backend.files,
            source,
            target,
            force,
            progress,
            lambda old: require_unneeded(backend, old),
        )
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
    """List a folder of the lab's storage, with owners and sizes."""
    from zerolab.jobs.backends.cluster.connect import open_files, reach
    from zerolab.jobs.storage.files import shared_path
    from zerolab.plan.spaces import owner_of

    path = shared_path(path)
    with open_files(reach(stack)) as files:
        if not (top := files.stat(path)):
            raise UsageError(f"{path} does not exist")
        entries = files.listing(path, with_sizes=True) if top.folder else [top]
        folder = path if top.folder else posixpath.dirname(path)
        real = files.ask("targets", path=folder)["paths"]
        owners = [owner_of(real[entry.name], files.user) for entry in entries]
    if as_json:
        shown = [{**asdict(e), "owner": owner} for e, owner in zip(entries, owners, strict=True)]
        print_json({"path": path, "entries": shown})
        return
    rows = table("", "", "", "")
    for entry, owner in zip(entries, owners, strict=True):
        modified = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.modified))
        size = f"{'' if entry.counted else 'over '}{entry.size:,}"
        rows.add_row(modified, owner, size, entry.name + "/" * entry.folder)
    print_table(rows)


def rm(
    stack: LabArgument,
    names: Annotated[
        list[str],
        typer.Argument(metavar="WHAT", help="Paths, runs, submissions' ids or cached hub models."),
    ],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask about folders.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Delete your files, runs or cached models, unless a job that runs or waits needs them."""
    from zerolab.jobs.backends.cluster.backend import open_cluster
    from zerolab.jobs.backends.cluster.connect import reach
    from zerolab.jobs.removal import find_removable, require_unneeded

    with open_cluster(kube := reach(stack)) as backend:
        paths = sorted({path for name in names for path in find_removable(backend, name)})
        paths = [p for p in paths if not any(p.startswith(f"{other}/") for other in paths)]
        require_unneeded(backend, paths)
        found = {path: backend.files.ask("place", path=path, with_size=True) for path in paths}
    if not yes and any(place["folder"] for place in found.values()):
        for path, place in found.items():
            err.print(f"{path} ({decimal(place['size'])})")
        if as_json or not sys.stdin.isatty():
            raise UsageError("nothing was deleted", "add --yes")
        typer.confirm("Delete them, with all that they hold?", abort=True, err=True)
    with open_cluster(kube) as backend:
        require_unneeded(backend, paths)  # a job may have been submitted meanwhile
        for path in paths:
            backend.files.ask("remove", path=path)
    freed_bytes = sum(place["size"] for place in found.values())
    if as_json:
        print_json({"deleted": paths, "freed_bytes": freed_bytes})
    else:
        out.print("\n".join([*paths, f"Deleted {len(paths)}, and freed {decimal(freed_bytes)}."]))


def share(
    stack: LabArgument,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_SHARED_PATH)],
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Of the copy. Default: its own.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Copy a file or a folder of yours to /shared/common, where every member can read it."""
    from zerolab.jobs.backends.cluster.connect import open_files, reach
    from zerolab.jobs.storage import snapshots
    from zerolab.jobs.storage.files import shared_path
    from zerolab.plan.spaces import COMMON

    path = shared_path(source)
    name = name or posixpath.basename(path)
    if path == SHARED:
        fix = "name a file or a folder, like runs/chat/ID/model"
        raise UsageError(f"{path} cannot be shared whole", fix)
    if "/" in name or name.startswith("."):
        raise UsageError(f"the copy cannot be named {name}", "give a NAME with no / or first dot")
    with open_files(reach(stack)) as files, transfer_progress() as progress:
        target = f"{SHARED}/{COMMON}/{files.user}/{name}"
        if not (files.stat(path) and (entries := files.walk(path))):
            raise UsageError(f"{path} does not exist, or has no files")
        if files.stat(target):
            raise ZerolabError(f"{target} exists", "give another NAME, or `zerolab rm` it first")
        snapshots.copy(files, path, entries, target, progress)
    _report([target], as_json)


def _report(written: list[str], as_json: bool) -> None:
    if as_json:
        print_json({"files": written})
    else:
        out.print("\n".join(written) or "There were no files to copy.")

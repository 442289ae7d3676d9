"""Copies files to and from /shared. A file appears under its name only when it is whole."""

import os
import posixpath
from collections.abc import Callable, Sequence
from pathlib import Path

from rich.filesize import decimal

from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.storage.files import CHUNK_BYTES, Files, LocalFiles, shared_path
from zerolab.lab.units import format_size

Progress = Callable[[str, int, int], None]
"""Takes what is being copied, the bytes done and the bytes in all."""


def put(
    files: Files,
    source: Path,
    target: str,
    force: bool,
    progress: Progress,
    check_replaced: Callable[[list[str]], object] = len,
) -> list[str]:
    """Like `cp -rL`: into `target` if that is a folder or ends with a slash."""
    if not source.exists():
        raise UsageError(f"{source} does not exist")
    path = shared_path(target)
    if target.endswith("/") or ((entry := files.stat(path)) and entry.folder):
        path = posixpath.join(path, Path(os.path.abspath(source)).name)
    pairs = [(source, path)]
    if source.is_dir():
        pairs = [(source / e.name, f"{path}/{e.name}") for e in LocalFiles().walk(str(source))]
    existing = [to for _, to in pairs if files.stat(to)]
    _refuse_to_replace([] if force else existing)
    check_replaced(existing)
    upload(files, pairs, str(source), progress)
    return [to for _, to in pairs]


def require_room(files: Files, size_bytes: int, what: str) -> None:
    if size_bytes > (room := files.room()).free_bytes:
        whose, more = f"/shared's {decimal(room.size_bytes)}", ""
        if room.is_of_the_limit:
            whose = f"your limit of {format_size(room.size_bytes)}"
            more = f", or ask for a higher users.{files.user}.storage"
        raise ZerolabError(
            f"{what} needs {decimal(size_bytes)}, "
            f"and {decimal(room.free_bytes)} is left of {whose}",
            f"make room with `zerolab ls`, `zerolab rm` and `zerolab checkpoints --prune`{more}",
        )


def upload_folder(
    files: Files, sources: list[Path], target: str, label: str, progress: Progress
) -> None:
    """The folder appears only when it has all of these files."""
    with files.drafting(target) as draft:
        upload(files, [(file, f"{draft}/{file.name}") for file in sources], label, progress)


def upload(files: Files, pairs: Sequence[tuple[Path, str]], label: str, progress: Progress) -> None:
    done, total = 0, sum(source.stat().st_size for source, _ in pairs)
    require_room(files, total, label)
    for source, target in pairs:
        with source.open("rb") as stream, files.drafting(target) as draft:
            files.append(draft, b"")
            while chunk := stream.read(CHUNK_BYTES):
                files.append(draft, chunk)
                done += len(chunk)
                progress(label, done, total)


def get(files: Files, source: str, target: str, force: bool, progress: Progress) -> list[Path]:
    """Like `cp -rL`: into `target` if that is a folder or ends with a slash."""
    path = shared_path(source)
    if not (top := files.stat(path)):
        raise UsageError(
            f"{path} does not exist",
            "`zerolab ls STACK` lists /shared; a run's results are under runs/",
        )
    here = Path(target)
    if target.endswith("/") or here.is_dir():
        here /= top.name
    found = [(posixpath.normpath(f"{path}/{e.name}"), e, here / e.name) for e in files.walk(path)]
    _refuse_to_replace([to for _, _, to in found if not force and to.exists()])
    done, total = 0, sum(entry.size for _, entry, _ in found)
    for remote, _, local in found:
        local.parent.mkdir(parents=True, exist_ok=True)
        draft = local.with_name(f".partial-{os.getpid()}")
        try:
            with draft.open("wb") as stream:
                for chunk in files.chunks(remote):
                    done += stream.write(chunk)
                    progress(path, done, total)
            draft.replace(local)
        finally:
            draft.unlink(missing_ok=True)
    return [local for _, _, local in found]


def _refuse_to_replace(existing: Sequence[object]) -> None:
    if existing:
        more = f" and {len(existing) - 1} more" if existing[1:] else ""
        raise ZerolabError(
            f"{existing[0]}{more} would be replaced", "add --force, or use another name"
        )

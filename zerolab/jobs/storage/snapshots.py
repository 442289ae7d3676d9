"""Copies within the lab's storage. A submission reads such a copy, which nobody replaces."""

import posixpath
import re
from collections.abc import Sequence

from zerolab.cache import fingerprint
from zerolab.errors import ZerolabError
from zerolab.jobs.storage.files import Entry, Files
from zerolab.jobs.storage.transfer import Progress, require_room
from zerolab.lab.stack import SHARED

UPLOADS = f"{SHARED}/uploads"
_COPY_BYTES = 2**28
# Uploads are never written again, and neither is a revision in a model cache.
_FIXED = re.compile(rf"{UPLOADS}/.+|{SHARED}/(cache/)?models/[^/]+/[0-9a-f]{{40}}(/.*)?")


def is_fixed(path: str) -> bool:
    return bool(_FIXED.fullmatch(posixpath.normpath(path)))


def copy(
    files: Files, source: str, entries: Sequence[Entry], target: str, progress: Progress
) -> None:
    """`entries` are of `Files.walk(source)`. On XFS, a copy shares the original's blocks."""
    done, total = 0, sum(entry.size for entry in entries)
    require_room(files, total, f"a copy of {source}")
    with files.drafting(target) as draft:
        for entry in entries:
            old, new = (posixpath.normpath(f"{top}/{entry.name}") for top in (source, draft))
            for offset in range(0, entry.size or 1, _COPY_BYTES):
                files.ask("copy", path=old, to=new, offset=offset, size=_COPY_BYTES)
                progress(source, done := done + min(_COPY_BYTES, entry.size - offset), total)
        if not set(entries) <= set(files.walk(source)):
            raise ZerolabError(
                f"{source} changed while it was copied", "try again when it is whole"
            )


def snapshot(
    files: Files, path: str, progress: Progress, entries: Sequence[Entry] | None = None
) -> str:
    """Of a file, or of a folder or those `entries` of it. One version is copied only once."""
    if is_fixed(path):
        return path
    path = posixpath.normpath(path)
    entries = files.walk(path) if entries is None else entries
    target = f"{UPLOADS}/{fingerprint(path, entries)}/{posixpath.basename(path)}"
    if not entries:
        raise ZerolabError(f"{path} has no files", "correct the path")
    if not files.stat(target):
        copy(files, path, entries, target, progress)
    return target

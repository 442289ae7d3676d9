"""Runs in a pod, as `python -c`, and answers requests about files. Standard library only.

A request and a reply are each a line of JSON. One with `bytes` is followed by that many bytes.
"""

import contextlib
import json
import os
import shutil
import socket
import sys
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

Reply = dict[str, Any]

drafts: list[Path] = []


def describe(path: Path) -> Reply:
    status = path.stat()
    return {
        "name": path.name,
        "folder": path.is_dir(),
        "size": status.st_size,
        "modified": status.st_mtime,
    }


def stat(path: str) -> Reply:
    return {"entry": describe(Path(path)) if Path(path).exists() else None}


def listing(path: str) -> Reply:
    entries = []
    for child in sorted(Path(path).iterdir()):
        with contextlib.suppress(FileNotFoundError):  # just removed, or a broken link
            if not child.name.startswith(".partial-"):
                entries.append(describe(child))
    return {"entries": entries}


def read(path: str, offset: int, size: int) -> Reply:
    with Path(path).open("rb") as stream:
        stream.seek(offset)
        return {"data": stream.read(size)}


def draft(path: str) -> Reply:
    """A hidden place beside `path`. It is removed when the session ends, unless committed."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    drafts.append(Path(path).with_name(f".partial-{os.urandom(6).hex()}"))
    return {"path": str(drafts[-1])}


def append(path: str, data: bytes) -> Reply:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("ab") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())
    return {}


def commit(path: str, target: str) -> Reply:
    Path(path).replace(target)
    return {}


def sizes(path: str) -> Reply:
    """Of each folder in there, with all that it holds."""
    folders = []
    for folder in filter(Path.is_dir, sorted(Path(path).glob("*"))):
        with contextlib.suppress(FileNotFoundError):  # a run prunes its own
            size = sum(file.lstat().st_size for file in folder.rglob("*") if not file.is_dir())
            folders.append({**describe(folder), "size": size})
    return {"folders": folders}


def remove(path: str) -> Reply:
    """Renamed first, so that a folder which is half gone is never taken for a whole one."""
    shutil.rmtree(Path(path).rename(draft(path)["path"]))
    return {}


def reaches(url: str) -> Reply:
    try:
        urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=10).close()
    except urllib.error.HTTPError as error:
        return {"reached": error.code == 401}  # the hub itself, asking for a token
    except OSError:
        return {"reached": False}
    return {"reached": True}


def resolve(name: str) -> Reply:
    return {"address": socket.gethostbyname(name)}


_ACTIONS: dict[str, Any] = {
    action.__name__: action
    for action in (stat, listing, read, draft, append, commit, sizes, remove, reaches, resolve)
}


def answer(action: str, request: dict[str, Any]) -> Reply:
    try:
        return dict(_ACTIONS[action](**request))
    except OSError as error:
        return {"error": error.strerror or str(error)}


def serve() -> None:
    while (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        request = json.loads(line)
        if "bytes" in request:
            request["data"] = sys.stdin.buffer.read(request.pop("bytes"))
        reply = answer(request.pop("action"), request)
        data = reply.pop("data", b"")
        sys.stdout.buffer.write(json.dumps({**reply, "bytes": len(data)}).encode() + b"\n" + data)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    try:
        serve()
    finally:
        for left in drafts:
            if left.is_dir():
                shutil.rmtree(left)
            left.unlink(missing_ok=True)

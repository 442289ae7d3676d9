"""Runs in a pod, as `python -c`, and answers requests about files. Standard library only.

A request and a reply are each a line of JSON. One with `bytes` is followed by that many bytes.
"""

import contextlib
import ctypes
import errno
import json
import os
import shutil
import socket
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Reply = dict[str, Any]

SHARED = Path("/shared")
_COUNTING_S = 20

drafts: list[Path] = []
listeners: list[socket.socket] = []


def require_own_links(path: str, writes: bool) -> None:
    """The administrator sees all folders, so a member's link must not lead them into another's."""
    members, given = SHARED / "members", Path(path)
    if os.environ.get("MEMBER") or not given.is_relative_to(SHARED):
        return
    # The link itself may be deleted or replaced. Old paths lead into members' folders too.
    for place in reversed([*given.parents] if writes else [given, *given.parents]):
        real = place.resolve()
        if real.parent in (members, SHARED / "common") or members in real.parents:
            user = real.relative_to(SHARED).parts[1]
            allowed = [members / user, SHARED / "common" / user]
            allowed += [] if writes else [SHARED / "common", SHARED / "models"]
            end = (given.parent if writes else given).resolve()
            if not any(map(end.is_relative_to, allowed)):
                raise OSError(errno.EPERM, f"it has a link that leads out of the folder of {user}")
            return


def files_in(top: Path) -> Iterator[Path]:
    """Links are not followed, and a member's /shared is without what all members have."""
    for parent, folders, names in os.walk(top):
        if Path(parent) == SHARED and os.environ.get("MEMBER"):
            folders[:] = set(folders) - {"common", "models"}
        yield from (Path(parent, name) for name in names)


def size_of(top: Path, deadline: float = float("inf")) -> tuple[int, bool]:
    """Also returns whether all was counted in time."""
    size = 0
    for file in files_in(top):
        if time.monotonic() > deadline:
            return size, False
        with contextlib.suppress(FileNotFoundError):  # a run prunes its own
            size += file.lstat().st_size
    return size, True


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


def listing(path: str, with_sizes: bool = False) -> Reply:
    entries, deadline = [], time.monotonic() + _COUNTING_S
    for child in sorted(Path(path).iterdir()):
        with contextlib.suppress(FileNotFoundError):  # just removed, or a broken link
            if not child.name.startswith(".partial-"):
                entries.append(describe(child))
    for entry in entries:
        if with_sizes and entry["folder"]:
            entry["size"], entry["counted"] = size_of(Path(path, entry["name"]), deadline)
    return {"entries": entries}


def _raise_denial(error: OSError) -> None:
    if isinstance(error, PermissionError):
        raise OSError(error.errno, f"{error.filename} in it may not be read")


def walk(path: str) -> Reply:
    """Every file, by its path from `path`, which may be a file itself. Links are followed."""
    top = Path(path)
    found: list[Path] = []
    for parent, folders, names in os.walk(top, onerror=_raise_denial, followlinks=True):
        here = Path(parent).resolve()
        loops = [name for name in folders if here.is_relative_to(Path(parent, name).resolve())]
        folders[:] = sorted(n for n in folders if not (n in loops or n.startswith(".partial-")))
        found += (Path(parent, name) for name in sorted(names) if not name.startswith(".partial-"))
    files = filter(Path.is_file, found if top.is_dir() else [top])
    return {
        "entries": [{**describe(file), "name": str(file.relative_to(top))} for file in files],
        "broken": [str(file) for file in found if file.is_symlink() and not file.exists()],
    }


def submissions(path: str, pattern: str) -> Reply:
    """Without the links that the administrator has to members' runs."""
    folders = (found.parent for found in Path(path).glob(f"{pattern}/contract"))
    return {"paths": [str(folder) for folder in folders if not folder.is_symlink()]}


def place(path: str, with_size: bool = False) -> Reply:
    """Of the entry itself, also if it is a link, with the links on the way to it followed."""
    real = Path(path).parent.resolve() / Path(path).name
    exists, is_folder = os.path.lexists(real), real.is_dir() and not real.is_symlink()
    size = 0
    if with_size and exists:
        size = (
            size_of(real, time.monotonic() + _COUNTING_S)[0] if is_folder else real.lstat().st_size
        )
    return {"path": str(real), "exists": exists, "folder": is_folder, "size": size}


def targets(path: str) -> Reply:
    """Where each entry of a folder really is."""
    real = {child: child.resolve() for child in Path(path).iterdir()}
    return {"paths": {c.name: str(r if r.is_relative_to(SHARED) else c) for c, r in real.items()}}


def room() -> Reply:
    """With a project quota, the filesystem itself gives the member's limit as its size."""
    disk, limit = shutil.disk_usage(SHARED), int(os.environ.get("STORAGE_LIMIT") or 0)
    found = {"size_bytes": disk.total, "free_bytes": disk.free, "limit_bytes": limit or None}
    if not limit or abs(disk.total - limit) < 2**12:
        return {**found, "limit_is_hard": bool(limit)}
    published = SHARED / "common" / os.environ["MEMBER"]
    used = size_of(SHARED)[0] + size_of(published)[0]
    left = (
        {"size_bytes": limit, "free_bytes": max(0, limit - used)}
        if limit - used < disk.free
        else {}
    )
    return {**found, **left, "limit_is_hard": False}


def read(path: str, offset: int, size: int) -> Reply:
    if Path(path).is_fifo():  # which would never answer
        raise OSError(errno.EINVAL, "it is a pipe")
    with Path(path).open("rb") as stream:
        stream.seek(offset)
        return {"data": stream.read(size)}


def ends(sizes: dict[str, int]) -> Reply:
    """The last bytes of several files, one after the other. A file that is missing has none."""
    parts = []
    for path, size in sizes.items():
        require_own_links(path, writes=False)
        try:
            parts.append(read(path, max(0, os.stat(path).st_size - size), size)["data"])
        except (FileNotFoundError, NotADirectoryError):
            parts.append(b"")
    return {"data": b"".join(parts), "lengths": list(map(len, parts))}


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


def copy(path: str, to: str, offset: int, size: int) -> Reply:
    """By the server, where NFS and the filesystem can."""
    # The Python of Ray's image is conda's, which is built without os.copy_file_range.
    copy_range = ctypes.CDLL(None, use_errno=True).copy_file_range
    Path(to).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("rb") as source, Path(to).open("r+b" if offset else "wb") as target:
        source.seek(offset)
        target.seek(offset)
        while done := copy_range(source.fileno(), None, target.fileno(), None, size, 0):
            if done < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            size -= done
        os.fsync(target.fileno())
    os.chmod(to, Path(path).stat().st_mode & 0o777 | 0o600)
    return {}


def commit(path: str, target: str) -> Reply:
    Path(path).replace(target)
    return {}


def sizes(path: str) -> Reply:
    """Of each folder in there, with all that it holds."""
    folders = []
    for folder in filter(Path.is_dir, sorted(Path(path).glob("*"))):
        with contextlib.suppress(FileNotFoundError):  # a run prunes its own
            folders.append({**describe(folder), "size": size_of(folder)[0]})
    return {"folders": folders}


def remove(path: str) -> Reply:
    """Renamed first, so that a folder which is half gone is never taken for a whole one."""
    if Path(path).is_symlink() or not Path(path).is_dir():
        Path(path).unlink()
    else:
        shutil.rmtree(Path(path).rename(draft(path)["path"]))
    return {}


def reaches(url: str) -> Reply:
    try:
        urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=10).close()
    except urllib.error.HTTPError as error:
        return {"reached": error.code == 401, "public": False}  # the hub asks for a token
    except OSError:
        return {"reached": False, "public": False}
    return {"reached": True, "public": True}


def resolve(name: str) -> Reply:
    return {"address": socket.gethostbyname(name)}


def listen() -> Reply:
    """Until the session ends."""
    listeners.append(socket.create_server(("", 0)))
    return {
        "address": socket.gethostbyname(socket.gethostname()),
        "port": listeners[-1].getsockname()[1],
    }


def connects(address: str, port: int) -> Reply:
    with contextlib.suppress(OSError), socket.create_connection((address, port), timeout=3):
        return {"connected": True}
    return {"connected": False}


_WRITING = (draft, append, commit, remove)
_ACTIONS: dict[str, Any] = {
    action.__name__: action
    for action in (
        *_WRITING,
        stat,
        listing,
        walk,
        submissions,
        place,
        targets,
        room,
        read,
        ends,
        copy,
        sizes,
        *(reaches, resolve, listen, connects),
    )
}


def answer(action: str, request: dict[str, Any]) -> Reply:
    try:
        if "path" in request:
            require_own_links(request["path"], _ACTIONS[action] in (*_WRITING, place))
        return dict(_ACTIONS[action](**request))
    except RuntimeError as error:  # a loop of links
        return {"error": str(error)}
    except OSError as error:
        if error.errno == errno.EROFS:
            own = f"{SHARED}/common/{os.environ.get('MEMBER')}"
            return {
                "error": f"only its owner can write there; use another path, or publish in {own}"
            }
        if error.errno in (errno.EEXIST, errno.ENOTDIR):
            return {"error": "that path has a file in the place of a folder"}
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

"""Who has held what, in files that outlive the cluster. `zerolab usage` reads them.

usage/YYYY-MM.jsonl    a line for each pod that has ended
usage/running.json     those lines for the other pods, as far as they have got
storage/YYYY-MM.jsonl  a line whenever the size of someone's files has changed by a hundredth
"""

import contextlib
import json
import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from .api import Object, only

HALF_LIFE_S = 7 * 86400
_SAVE_S = 5
_NOTABLE = 0.01
_NOT_OWN = ("members", "former-members", "common", "models", ".layout")


def append(file: Path, line: Object) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a+b") as stream:
        stream.seek(max(0, stream.tell() - 1))
        is_cut = stream.read() not in (b"", b"\n")  # by a full disk, or a power cut
        stream.write(b"\n" * is_cut + json.dumps(line).encode() + b"\n")


def replace(file: Path, content: object) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    (draft := file.with_name(f".partial-{file.name}")).write_text(json.dumps(content))
    draft.replace(file)


def read(file: Path) -> Object:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return dict(json.loads(file.read_bytes()))
    return {}


def _lines(folder: Path) -> Iterator[Object]:
    for file in sorted(folder.glob("*.jsonl")):
        for text in file.read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                yield json.loads(text)


def _month_file(folder: Path, at: float) -> Path:
    return folder / time.strftime("%Y-%m.jsonl", time.gmtime(at))


class Ledger:
    def __init__(self, folder: Path, now: float) -> None:
        self._folder, self._saved, self._origin = folder / "usage", 0.0, now
        self._closed: set[str] = set()
        self._past: dict[str, Counter[str]] = {"gpus": Counter(), "cpu": Counter()}
        for line in _lines(self._folder):
            self._count(line)
        self._running: Object = read(self._folder / "running.json").get("pods", {})

    def note(self, pods: Iterable[tuple[str, Object]], now: float) -> None:
        """`pods` are all that there are, each after its user."""
        seen = {}
        for user, pod in pods:
            if pod["start"] and (uid := pod["metadata"]["uid"]) not in self._closed:
                line = {"format_version": 1, "pod": uid, "user": user}
                line |= only(pod, "job", "gpus", "cpu", "start") | {"end": pod["end"] or now}
                if pod["end"]:
                    self._close(line)
                else:
                    seen[uid] = line
        # One that went while nobody looked counts until it was last seen.
        for uid in self._running.keys() - seen.keys() - self._closed:
            self._close(self._running[uid])
        is_due = seen.keys() != self._running.keys() or (seen and now > self._saved + _SAVE_S)
        self._running = seen
        if is_due:
            replace(self._folder / "running.json", {"format_version": 1, "pods": seen})
            self._saved = now

    def shares(self, resource: str) -> dict[str, float]:
        """Each user's part of all use of `gpus` or `cpu`, of which the old counts less."""
        used = Counter(self._past[resource])
        for line in self._running.values():
            used[line["user"]] += self._weight(line, resource)
        return {user: amount / used.total() for user, amount in used.items() if amount}

    def _close(self, line: Object) -> None:
        append(_month_file(self._folder, line["end"]), line)
        self._count(line)

    def _count(self, line: Object) -> None:
        self._closed.add(line["pod"])
        for resource, used in self._past.items():
            used[line["user"]] += self._weight(line, resource)

    def _weight(self, line: Object, resource: str) -> int:
        start, end = (2 ** ((line[key] - self._origin) / HALF_LIFE_S) for key in ("start", "end"))
        return int(line[resource] * max(0, end - start) * HALF_LIFE_S / math.log(2) * 1000)


def note_storage(folder: Path, shared: Path, administrator: str, now: float) -> None:
    """Each user's folder, with what they have published."""
    known = {line["user"]: line["bytes"] for line in _lines(folder / "storage")}
    places = {home.name: [home] for home in shared.glob("members/*")}
    places[administrator] = [top for top in shared.iterdir() if top.name not in _NOT_OWN]
    sizes = dict.fromkeys(known, 0) | {
        user: sum(map(_size, [*tops, shared / "common" / user])) for user, tops in places.items()
    }
    for user, size in sizes.items():
        if user not in known or abs(size - known[user]) > size * _NOTABLE:
            line = {"format_version": 1, "time": round(now), "user": user, "bytes": size}
            append(_month_file(folder / "storage", now), line)


def _size(top: Path) -> int:
    if top.is_symlink() or not top.is_dir():
        return top.lstat().st_size if top.exists() else 0
    size = 0
    for parent, _, names in os.walk(top):
        for name in names:
            with contextlib.suppress(OSError):  # a run prunes its own
                size += os.lstat(os.path.join(parent, name)).st_size
    return size

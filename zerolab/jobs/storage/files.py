"""Files in a pod or on this computer, both through the actions of `file_agent`."""

import contextlib
import io
import json
import logging
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Protocol

from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.storage import file_agent
from zerolab.jobs.storage.file_agent import Reply
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import SHARED
from zerolab.models.lock import is_shared

log = logging.getLogger(__name__)

CHUNK_BYTES = 4 * 2**20
AGENT = Path(file_agent.__file__)


class Channel(Protocol):
    def send(self, data: bytes) -> None: ...
    def receive(self) -> bytes: ...


@dataclass(frozen=True)
class Entry:
    name: str
    folder: bool
    size: int
    modified: float
    counted: bool = True
    """False for a folder that was too large to add up in time."""


@dataclass(frozen=True)
class Room:
    """Of the disk, or of the member's limit if that leaves less."""

    size_bytes: int
    free_bytes: int
    limit_bytes: int | None
    limit_is_hard: bool

    @property
    def is_of_the_limit(self) -> bool:
        return self.limit_is_hard or self.size_bytes == self.limit_bytes


def shared_path(written: str) -> str:
    """A path as pods see it. A relative one starts at /shared."""
    path = posixpath.normpath(posixpath.join(SHARED, written))
    if not is_shared(path):
        raise UsageError(
            f"{written} is outside {SHARED}", f"use a path like {SHARED}/data/train.jsonl"
        )
    return path


class Files(ABC):
    user = ADMINISTRATOR
    """Whose /shared this is."""

    def stat(self, path: str) -> Entry | None:
        entry = self.ask("stat", path=path)["entry"]
        return Entry(**entry) if entry else None

    def listing(self, path: str, with_sizes: bool = False) -> list[Entry]:
        return [
            Entry(**e) for e in self.ask("listing", path=path, with_sizes=with_sizes)["entries"]
        ]

    def walk(self, path: str) -> list[Entry]:
        reply = self.ask("walk", path=path)
        for link in reply["broken"]:
            log.warning("Left out, since it is a link to nothing: %s", link)
        return [Entry(**entry) for entry in reply["entries"]]

    def room(self) -> Room:
        reply = self.ask("room")
        return Room(*(reply[field.name] for field in fields(Room)))

    def chunks(self, path: str, offset: int = 0) -> Iterator[bytes]:
        while data := self.ask("read", path=path, offset=offset, size=CHUNK_BYTES)["data"]:
            offset += len(data)
            yield data

    def tail(self, path: str, offset: int = 0) -> bytes:
        """From `offset`, or the last `-offset` bytes. Nothing if the file does not exist yet."""
        if not (entry := self.stat(path)):
            return b""
        return b"".join(self.chunks(path, offset if offset >= 0 else max(0, entry.size + offset)))

    def ends(self, sizes: dict[str, int]) -> list[bytes]:
        """The last so many bytes of each file, in one exchange."""
        reply = self.ask("ends", sizes=sizes)
        data = io.BytesIO(reply["data"])
        return list(map(data.read, reply["lengths"]))

    def append(self, path: str, data: bytes) -> None:
        self.ask("append", data, path=path)

    @contextlib.contextmanager
    def drafting(self, target: str) -> Iterator[str]:
        """A path to write a file or a folder to, which becomes `target` only if all goes well."""
        draft = self.ask("draft", path=target)["path"]
        yield draft
        self.ask("commit", path=draft, target=target)

    def write(self, path: str, text: str) -> None:
        with self.drafting(path) as draft:
            self.append(draft, text.encode())

    def ask(self, action: str, data: bytes | None = None, **request: object) -> dict[str, Any]:
        reply = self._exchange(action, data, request)
        if "error" in reply:
            subject = request.get("target") or request.get("path") or request.get("name")
            if isinstance(sizes := request.get("sizes"), dict):
                subject = posixpath.commonpath(list(sizes))
            raise ZerolabError(f"{str(subject).partition('/.partial-')[0]}: {reply['error']}")
        return reply

    @abstractmethod
    def _exchange(self, action: str, data: bytes | None, request: dict[str, object]) -> Reply: ...


class LocalFiles(Files):
    def _exchange(self, action: str, data: bytes | None, request: dict[str, object]) -> Reply:
        return file_agent.answer(action, request if data is None else {**request, "data": data})


class PodFiles(Files):
    def __init__(self, channel: Channel, user: str = ADMINISTRATOR) -> None:
        self._channel, self.user = channel, user
        self._buffer = bytearray()

    def _exchange(self, action: str, data: bytes | None, request: dict[str, object]) -> Reply:
        if data is not None:
            request["bytes"] = len(data)
        self._channel.send(
            json.dumps({"action": action, **request}).encode() + b"\n" + (data or b"")
        )
        while (end := self._buffer.find(b"\n") + 1) == 0:
            self._buffer += self._channel.receive()
        reply: dict[str, Any] = json.loads(self._buffer[:end])
        while len(self._buffer) < end + reply["bytes"]:
            self._buffer += self._channel.receive()
        reply["data"] = bytes(self._buffer[end:])
        self._buffer.clear()
        return reply

"""The file of results: appended to as they come, and put in order at the end."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import BaseModel, ConfigDict, ValidationError

from zerolab.errors import UsageError
from zerolab.training.data.values import Record

_LINE_START = b'{"index":'


class Result(BaseModel):
    """One line. It has `response` or `error`."""

    model_config = ConfigDict(extra="allow")

    index: int
    input: Record
    response: str | None = None
    error: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    seconds: float | None = None
    """Of the attempt that was answered."""
    attempts: int = 1
    request: str
    """A digest of all that was sent, by which a rerun knows it."""

    def line(self) -> bytes:
        # In ASCII, since U+2028 or half of a character in an answer would trip other readers.
        return json.dumps(self.model_dump(exclude_none=True)).encode() + b"\n"


def request_ids(bodies: Iterable[dict[str, Any]]) -> list[str]:
    """A prompt that is there twice is sent twice."""
    seen: Counter[str] = Counter()
    ids = []
    for body in bodies:
        digest = hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()[:24]
        seen[digest] += 1
        ids.append(f"{digest}-{seen[digest]}")
    return ids


class Results:
    def __init__(self, stream: BinaryIO | None = None) -> None:
        self.by_request: dict[str, Result] = {}
        self._stream = stream

    def add(self, result: Result) -> None:
        self.by_request[result.request] = result
        if self._stream:
            self._stream.write(result.line())
            self._stream.flush()

    def in_order(self) -> list[Result]:
        return sorted(self.by_request.values(), key=lambda result: result.index)


@contextlib.contextmanager
def open_results(
    file: Path | None, ids: list[str], rows: list[Record], force: bool
) -> Iterator[Results]:
    """With the answers that the file has already. `force` drops those to other requests."""
    if file is None:
        yield Results()
        return
    file = file.resolve()
    if file.exists() and not file.is_file():
        raise UsageError(f"{file} is not a plain file", "give --out a name like results.jsonl")
    with _writing(file), file.open("a+b") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another run is writing {file}", "wait for it to end") from None
        earlier, end = _read(file, stream)
        answered = {result.request: result for result in earlier if result.response is not None}
        if (others := len(answered.keys() - set(ids))) and not force:
            raise UsageError(
                f"{file} has {others:,} answer(s) to other prompts, or from another model or "
                "other settings",
                "use another --out, or --force to drop those",
            )
        stream.truncate(end)
        stream.seek(max(0, end - 1))
        if stream.read(1) not in (b"", b"\n"):
            stream.write(b"\n")
        results = Results(stream)
        for index, (request, row) in enumerate(zip(ids, rows, strict=True)):
            if result := answered.get(request):
                results.by_request[request] = result.model_copy(
                    update={"index": index, "input": row}
                )
        try:
            yield results
        finally:
            _rewrite(file, results)


@contextlib.contextmanager
def _writing(file: Path) -> Iterator[None]:
    try:
        yield
    except* OSError as errors:
        reason = getattr(errors.exceptions[0], "strerror", None)
        raise UsageError(
            f"cannot write {file}: {reason}", "correct that; a rerun sends only what is missing"
        ) from None


def _read(file: Path, stream: BinaryIO) -> tuple[list[Result], int]:
    """And where they end: a run that was killed may have left half of a line."""
    stream.seek(0)
    results, end = [], 0
    for number, line in enumerate(stream, 1):
        try:
            if line.strip():
                results.append(Result.model_validate(json.loads(line)))
        except (ValidationError, ValueError, RecursionError):
            if not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)]):
                break
            raise UsageError(
                f"{file}, line {number}, is not a result of `zerolab infer`",
                "use another --out" + ", or remove that line" * bool(results),
            ) from None
        end += len(line)
    return results, end


def _rewrite(file: Path, results: Results) -> None:
    draft = file.with_name(f".partial-{file.name}")
    try:
        with draft.open("wb") as stream:
            stream.writelines(result.line() for result in results.in_order())
            stream.flush()
            os.fsync(stream.fileno())
        shutil.copymode(file, draft)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)

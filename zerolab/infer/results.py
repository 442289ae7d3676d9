"""The file of results: appended to as they come, and put in order at the end."""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import BaseModel, ConfigDict, ValidationError

from zerolab.errors import UsageError
from zerolab.infer.reply import CUT_OFF_REASONS, cut_off
from zerolab.training.data.values import Record

_LINE_START = b'{"index":'

log = logging.getLogger(__name__)


class Result(BaseModel):
    """One line. It has `response` or `error`."""

    model_config = ConfigDict(extra="allow")

    index: int
    input: Record
    response: str | None = None
    error: str | None = None
    partial_response: str | None = None
    """The text of a reply that failed."""
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    earlier_prompt_tokens: int | None = None
    """Like `earlier_completion_tokens`, of the failed replies that this line has replaced."""
    earlier_completion_tokens: int | None = None
    seconds: float | None = None
    """Of the attempt that got the reply."""
    attempts: int = 1
    url: str | None = None
    """The lines of 0.1.0 have none."""
    request: str
    """A digest of all that was sent, by which a rerun knows it."""

    @property
    def is_answer(self) -> bool:
        return self.response is not None

    @property
    def paid_prompt_tokens(self) -> int:
        return (self.prompt_tokens or 0) + (self.earlier_prompt_tokens or 0)

    @property
    def paid_completion_tokens(self) -> int:
        return (self.completion_tokens or 0) + (self.earlier_completion_tokens or 0)

    @property
    def lacks_usage(self) -> bool:
        """Whether the model wrote something, and the endpoint did not count it."""
        has_written = self.is_answer or bool(self.reasoning) or self.finish_reason == "length"
        return has_written and self.completion_tokens is None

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

    def answers(self, request: str) -> bool:
        return request in self.by_request and self.by_request[request].is_answer

    def add(self, result: Result) -> None:
        if failed := self.by_request.get(result.request):
            paid = {
                "earlier_prompt_tokens": failed.paid_prompt_tokens or None,
                "earlier_completion_tokens": failed.paid_completion_tokens or None,
            }
            result = result.model_copy(update=paid)
        self.by_request[result.request] = result
        if self._stream:
            self._stream.write(result.line())
            self._stream.flush()

    def in_order(self) -> list[Result]:
        return sorted(self.by_request.values(), key=lambda result: result.index)


@dataclass(frozen=True)
class Reuse:
    """Which of a file's answers a run takes as its own, and what becomes of the others."""

    url: str
    same_endpoint: bool
    """Whether the user says that the file's other URLs were this endpoint's."""
    force: bool
    """Whether to drop the others, and not refuse."""


@contextlib.contextmanager
def open_results(
    file: Path | None, ids: list[str], rows: list[Record], reuse: Reuse
) -> Iterator[Results]:
    """With what the file has already. A failure stays until it is replaced, for what it cost."""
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
        kept = _reusable(file, earlier, set(ids), reuse)
        stream.truncate(end)
        stream.seek(max(0, end - 1))
        if stream.read(1) not in (b"", b"\n"):
            stream.write(b"\n")
        results = Results(stream)
        for index, (request, row) in enumerate(zip(ids, rows, strict=True)):
            if result := kept.get(request):
                results.by_request[request] = result.model_copy(
                    update={"index": index, "input": row}
                )
        try:
            yield results
        finally:
            _rewrite(file, results)


def _reusable(file: Path, lines: list[Result], ids: set[str], reuse: Reuse) -> dict[str, Result]:
    earlier = list(map(_judged, lines))
    no_answers = sum(line.is_answer for line in lines) - sum(line.is_answer for line in earlier)
    if reuse.same_endpoint:
        earlier = [result.model_copy(update={"url": reuse.url}) for result in earlier]
    answers = [result for result in earlier if result.is_answer]
    if (others := len({answer.request for answer in answers} - ids)) and not reuse.force:
        raise UsageError(
            f"{file} has {others:,} answer(s) to other prompts, or from another model or "
            "other settings",
            "use another --out, or --force to drop those",
        )
    elsewhere = [answer.url for answer in answers if answer.url and answer.url != reuse.url]
    if elsewhere and not reuse.force:
        raise UsageError(
            f"{file} has {len(elsewhere):,} answer(s) from {', '.join(sorted(set(elsewhere)))}, "
            f"and --url is {reuse.url}",
            "use another --out, or --same-endpoint if only the address has changed, or --force "
            "to drop those",
        )
    # Lines without a URL belong with those that were added to them.
    urls = {reuse.url} if elsewhere else {reuse.url, None}
    answers_last = sorted(earlier, key=lambda result: result.is_answer)
    kept = {r.request: r for r in answers_last if r.request in ids and r.url in urls}
    if no_answers:
        log.warning(
            "Note: %s has %s empty or cut-off response(s), which count as failed.",
            *(file, f"{no_answers:,}"),
        )
    if unknown := sum(result.is_answer and not result.url for result in kept.values()):
        log.warning(
            "Note: %s has %s answer(s) with no URL, which are kept. If they are not from %s, use "
            "another --out; if they are, --same-endpoint records that.",
            *(file, f"{unknown:,}", reuse.url),
        )
    if dropped := len({answer.request for answer in answers}) - sum(
        result.is_answer for result in kept.values()
    ):
        log.warning("Note: --force drops %s answer(s) from %s.", f"{dropped:,}", file)
    return kept


def _judged(line: Result) -> Result:
    """0.1.0 stored every reply as a response, and left out its tool calls and reasoning."""
    if line.url or not line.is_answer:
        return line
    stopped_at_once = line.finish_reason == "stop" and line.completion_tokens in (0, 1)
    if line.finish_reason in CUT_OFF_REASONS:
        error = cut_off(line.finish_reason)
    elif line.response or stopped_at_once:
        return line
    else:
        error = "the stored response is empty"
    failure = {"response": None, "error": error, "partial_response": line.response or None}
    return line.model_copy(update=failure)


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

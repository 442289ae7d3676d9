"""The last answer about a stack, kept on this computer for `zerolab web` to show."""

import contextlib
import time
from pathlib import Path

from pydantic import BaseModel

from zerolab.cache import fingerprint
from zerolab.drift.describe import details, headline
from zerolab.drift.notify import state_dir
from zerolab.drift.report import Report
from zerolab.lab.stack import Stack


class Answer(BaseModel):
    time: float
    status: str
    headline: str
    details: list[str]


def _file(stack: Stack) -> Path:
    return state_dir() / f"last/{stack.name}-{fingerprint(str(stack.file.resolve()))}.json"


def keep(stack: Stack, report: Report) -> None:
    texts = {"headline": headline(stack.name, report), "details": [*details(stack.name, report)]}
    answer = Answer.model_validate({"time": time.time(), "status": report.status, **texts})
    with contextlib.suppress(OSError):  # the check's own answer does not depend on it
        (file := _file(stack)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.write_text(answer.model_dump_json(), encoding="utf-8")


def last_answer(stack: Stack) -> Answer | None:
    with contextlib.suppress(OSError, ValueError):
        return Answer.model_validate_json(_file(stack).read_bytes())
    return None

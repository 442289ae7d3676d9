"""events.jsonl: a line whenever a job enters another phase, or starts again."""

import contextlib
import time
from enum import StrEnum
from pathlib import Path

from zerolab.training.contract.folder import EVENTS_FILE
from zerolab.training.contract.records import Record


class Phase(StrEnum):
    BEGUN = "starting its program"
    MODEL = "fetching the model"
    DATA = "preparing the data"
    RANKS = "starting the ranks"
    LOADING = "loading the model"
    TRAINING = "training"
    EXPORTING = "saving the model"
    WAITING = "waiting"
    """Its pods were taken away."""

    @property
    def is_work(self) -> bool:
        return self in (Phase.TRAINING, Phase.EXPORTING)


class Restart(Record):
    step: int
    """That of the checkpoint from which it goes on, or 0."""
    cause: str


class Event(Record):
    time: float
    phase: Phase
    restart: Restart | None = None


def record(folder: str | Path, phase: Phase, restart: Restart | None = None) -> None:
    line = Event(time=round(time.time(), 2), phase=phase, restart=restart)
    with Path(folder, EVENTS_FILE).open("a", encoding="utf-8") as stream:
        stream.write(line.model_dump_json(exclude_none=True) + "\n")


def parse(content: bytes) -> list[Event]:
    found = []
    for line in content.splitlines():
        with contextlib.suppress(ValueError):  # a kill or a full disk may have cut one
            found.append(Event.model_validate_json(line))
    return found


def read(folder: Path) -> list[Event]:
    return parse(file.read_bytes()) if (file := folder / EVENTS_FILE).exists() else []

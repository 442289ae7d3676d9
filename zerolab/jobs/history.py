"""What a submission's folder says of it, in a size that does not grow with its steps."""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from zerolab.jobs.storage.files import Files
from zerolab.jobs.submissions import Ref
from zerolab.training.contract.folder import (
    CONTRACT_FOLDER,
    EVALUATION_FILE,
    MEMORY_FILE,
    METRICS_FILE,
)
from zerolab.training.contract.results import Memory
from zerolab.training.contract.spec import Contract
from zerolab.training.errors import RunError

WARM_UP_STEPS = 2
"""These allocate the optimizer's state and tune kernels, so no rate counts them."""
_MOST_SPANS = 400
_FILES = (
    *(f"{CONTRACT_FOLDER}/{name}" for name in ("run.json", "ds_config.json")),
    *(METRICS_FILE, EVALUATION_FILE, MEMORY_FILE),
)

_Amount = Annotated[FiniteFloat, Field(ge=0)]
_Read = TypeVar("_Read")


class Evaluation(BaseModel):
    step: int
    loss: FiniteFloat | None
    metrics: dict[str, FiniteFloat | None] = {}


class Line(Evaluation):
    """One line of metrics.jsonl."""

    total_steps: int
    tokens: _Amount
    seconds: _Amount
    time: Annotated[float, Field(ge=0, le=2**33)] | None = None
    learning_rate: _Amount | None = None
    grad_norm: _Amount | None = None
    rank_tokens: tuple[_Amount, ...] = ()
    rank_seconds: tuple[_Amount, ...] = ()


_Line = TypeVar("_Line", bound=Evaluation)


@dataclass(frozen=True)
class Spread:
    low: float
    mean: float
    high: float


@dataclass(frozen=True)
class Span:
    """Steps that follow each other. Tokens and seconds are sums over them."""

    last: Line
    steps: int
    tokens: float
    seconds: float
    loss: Spread | None
    grad_norm: Spread | None
    metrics: dict[str, Spread | None]
    ranked_steps: int
    """Those with as many ranks as the last, which are all that the next three cover."""
    rank_tokens: tuple[float, ...]
    rank_seconds: tuple[float, ...]
    slowest_seconds: float
    """Of whichever rank was the slowest in each step."""


@dataclass(frozen=True)
class History:
    contract: Contract | None
    spans: list[Span]
    evaluations: list[Evaluation]
    memory: Memory | None
    unreadable: list[str]
    """A sentence for each file of which something was left out."""

    @property
    def has_steps(self) -> bool:
        """Only zerolab's own loop records any."""
        return not self.contract or self.contract.run.has_steps

    @property
    def warm(self) -> list[Span]:
        """Without the warm-up, if anything came after it."""
        return self.spans[WARM_UP_STEPS:] or self.spans

    @property
    def tokens_per_s(self) -> float | None:
        seconds = sum(span.seconds for span in self.warm)
        return sum(span.tokens for span in self.warm) / seconds if seconds else None

    @property
    def step_seconds(self) -> float | None:
        steps = sum(span.steps for span in self.warm)
        return sum(span.seconds for span in self.warm) / steps if steps else None

    def peak_bytes(self, key: str) -> int | None:
        """The highest rank's. `key` is a field of `RankMemory`."""
        figures = (getattr(rank, key) for rank in (self.memory.ranks if self.memory else ()))
        return max((figure for figure in figures if figure is not None), default=None)


def read_history(folder: Path) -> History:
    """The submission may still be writing, or may have been killed at any point."""
    unreadable: list[str] = []

    def attempt(name: str, read: Callable[[Path], _Read]) -> _Read | None:
        try:
            return read(folder / name)
        except FileNotFoundError:
            return None
        except (ValueError, RunError):
            unreadable.append(f"{name} is damaged, or from a later release of zerolab.")
            return None

    def spans(file: Path) -> list[Span]:
        with file.open("rb") as stream:
            width = math.ceil(sum(1 for _ in stream) / _MOST_SPANS) or 1
        lines = _lines(file, Line, unreadable)
        found = [_span([line]) for line in itertools.islice(lines, WARM_UP_STEPS)]
        while group := list(itertools.islice(lines, width)):
            found.append(_span(group))
        return found

    return History(
        attempt(CONTRACT_FOLDER, Contract.read),
        attempt(METRICS_FILE, spans) or [],
        attempt(EVALUATION_FILE, lambda file: list(_lines(file, Evaluation, unreadable))) or [],
        attempt(MEMORY_FILE, lambda file: Memory.model_validate_json(file.read_bytes())),
        unreadable,
    )


def fetch_history(files: Files, ref: Ref) -> History:
    with tempfile.TemporaryDirectory() as here:
        Path(here, CONTRACT_FOLDER).mkdir()
        for name in (name for name in _FILES if files.stat(f"{ref.folder}/{name}")):
            with Path(here, name).open("wb") as stream:
                stream.writelines(files.chunks(f"{ref.folder}/{name}"))
        return read_history(Path(here))


def _lines(file: Path, kind: type[_Line], unreadable: list[str]) -> Iterator[_Line]:
    first, count = 0, 0
    with file.open("rb") as stream:
        for number, text in enumerate(stream, 1):
            try:
                yield kind.model_validate_json(text)
            except ValidationError:
                if text.endswith(b"\n") and text.strip():  # the last may be half written
                    first, count = first or number, count + 1
    if count:
        unreadable.append(f"{file.name}: {count:,} line(s) cannot be read, from line {first:,}.")


def _span(lines: Sequence[Line]) -> Span:
    workers = len(lines[-1].rank_seconds)
    ranked = [line for line in lines if len(line.rank_seconds) == workers > 0]
    return Span(
        last=lines[-1],
        steps=len(lines),
        tokens=sum(line.tokens for line in lines),
        seconds=sum(line.seconds for line in lines),
        loss=_spread([line.loss for line in lines]),
        grad_norm=_spread([line.grad_norm for line in lines]),
        metrics={
            name: _spread([line.metrics.get(name) for line in lines]) for name in lines[-1].metrics
        },
        ranked_steps=len(ranked),
        rank_tokens=column_sums([line.rank_tokens for line in ranked]),
        rank_seconds=column_sums([line.rank_seconds for line in ranked]),
        slowest_seconds=sum(max(line.rank_seconds) for line in ranked),
    )


def column_sums(rows: Sequence[Sequence[float]]) -> tuple[float, ...]:
    return tuple(map(sum, zip(*rows, strict=False)))


def _spread(values: Sequence[float | None]) -> Spread | None:
    known = [value for value in values if value is not None]
    return Spread(min(known), fmean(known), max(known)) if known else None

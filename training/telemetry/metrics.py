"""What rank 0 writes down of each step and each evaluation."""

import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zerolab.training.contract.folder import EVALUATION_FILE, METRICS_FILE, TENSORBOARD_FOLDER
from zerolab.training.contract.spec import Contract
from zerolab.training.telemetry.tensorboard import Board

Line = dict[str, Any]

# The other ranks wait while the past is replayed, and TensorBoard draws 1,000 points of a curve.
_MOST_REPLAYED = 10_000
_TAGS = {
    "loss": "loss/train",
    "learning_rate": "optimizer/learning_rate",
    "grad_norm": "optimizer/grad_norm",
    "tokens_per_s": "speed/tokens_per_s",
    "seconds": "speed/step_seconds",
}


@dataclass(frozen=True)
class Step:
    step: int
    total_steps: int
    loss: float
    tokens: int
    """Without padding."""
    seconds: float
    learning_rate: float | None = None
    grad_norm: float | None = None
    rank_tokens: Sequence[int] = ()
    rank_seconds: Sequence[float] = ()
    """Each rank's own work, as far as that can be told from waiting for the others."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The method's own."""


class Metrics:
    def __init__(self, contract: Contract, done: int) -> None:
        """`done` is the step of the checkpoint. What was written after it is forgotten."""
        self._folder = Path(contract.submission.folder)
        self._steps = _forget_after(done, self._folder / METRICS_FILE)
        self._may_repeat = bool(_forget_after(done, self._folder / EVALUATION_FILE))
        self._board = self._replayed()

    def step(self, step: Step) -> None:
        more = {
            "learning_rate": _rounded(step.learning_rate),
            "grad_norm": _rounded(step.grad_norm),  # infinite when fp16 overflows
            "rank_tokens": list(step.rank_tokens) or None,
            "rank_seconds": [_rounded(seconds, 4) or 0.0 for seconds in step.rank_seconds] or None,
            "metrics": {name: _rounded(value) for name, value in step.metrics.items()} or None,
        }
        line = {
            "step": step.step,
            "total_steps": step.total_steps,
            "loss": step.loss if math.isfinite(step.loss) else None,
            "tokens": step.tokens,
            "seconds": _rounded(step.seconds),
            "tokens_per_s": round(step.tokens / step.seconds, 1) if step.seconds else 0.0,
            **{key: value for key, value in more.items() if value is not None},
        }
        self._append(METRICS_FILE, line, step_scalars)
        self._steps += 1
        print(f"step {step.step}/{step.total_steps} loss {step.loss:.4f}", flush=True)

    def evaluation(
        self, step: int, loss: float, metrics: Mapping[str, float] | None = None
    ) -> None:
        """Step 0 is before training."""
        file = self._folder / EVALUATION_FILE
        if self._may_repeat and any(line["step"] >= step for line, _ in _lines(file)):
            # After a restart, the checkpoint's own step may be evaluated again.
            self._board.close()
            _forget_after(step - 1, file)
            self._board = self._replayed()
        self._may_repeat = False
        line: Line = {"step": step, "loss": loss if math.isfinite(loss) else None}
        if metrics:
            line["metrics"] = {name: _rounded(value) for name, value in metrics.items()}
        self._append(EVALUATION_FILE, line, evaluation_scalars)
        self._board.flush()
        print(f"held-out loss {loss:.4f} after {step} steps", flush=True)

    def close(self) -> None:
        self._board.close()

    def _append(self, name: str, line: Line, scalars: Callable[[Line], Line]) -> None:
        line["time"] = round(time.time(), 2)
        # Closing the file is what shows the line to other NFS clients.
        with (self._folder / name).open("a") as stream:
            stream.write(json.dumps(line, separators=(",", ":"), allow_nan=False) + "\n")
        self._board.add(line["step"], line["time"], scalars(line))

    def _replayed(self) -> Board:
        """From the lines, as a killed rank loses its last events and a resumed run has none."""
        board, now = Board(self._folder / TENSORBOARD_FOLDER), time.time()
        every = math.ceil(self._steps / _MOST_REPLAYED) or 1
        for index, (line, _) in enumerate(_lines(self._folder / METRICS_FILE)):
            if index % every == 0:
                board.add(line["step"], line.get("time", now), step_scalars(line))
        for line, _ in _lines(self._folder / EVALUATION_FILE):
            board.add(line["step"], line.get("time", now), evaluation_scalars(line))
        board.flush()
        return board


def step_scalars(line: Line) -> Line:
    scalars = {tag: line[key] for key, tag in _TAGS.items() if line.get(key) is not None}
    for key in "rank_seconds", "rank_tokens":
        scalars |= {f"{key}/{rank}": value for rank, value in enumerate(line.get(key, ()))}
    metrics = line.get("metrics", {}).items()
    return scalars | {f"metrics/{name}": value for name, value in metrics if value is not None}


def evaluation_scalars(line: Line) -> Line:
    scalars = {f"held_out/{name}": value for name, value in line.get("metrics", {}).items()}
    scalars["loss/held_out"] = line.get("loss")
    return {tag: value for tag, value in scalars.items() if value is not None}


def _rounded(value: float | None, digits: int = 6) -> float | None:
    """None for what JSON has no number for."""
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else None


def _lines(file: Path) -> Iterator[tuple[Line, bytes]]:
    """Each whole line, parsed and as it is. A kill or a full disk may have cut one."""
    if not file.exists():
        return
    with file.open("rb") as stream:
        for text in stream:
            try:
                line = json.loads(text)
            except ValueError:
                continue
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line, text.rstrip() + b"\n"


def _forget_after(step: int, file: Path) -> int:
    """Returns the number of lines that are left."""
    if not file.exists():
        return 0
    draft, kept = file.with_name(f".partial-{file.name}"), 0
    try:
        with draft.open("wb") as stream:
            for line, text in _lines(file):
                if line["step"] <= step:
                    stream.write(text)
                    kept += 1
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    return kept

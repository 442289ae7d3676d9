"""What `zerolab eval` asks of its job, and the scores.json that it gets back."""

from typing import Literal

from zerolab.training.contract.records import Record

LM_EVAL = "lm-eval==0.4.13"
ANSWERED_AT_ONCE = 8


class Comparison(Record):
    folder: str
    """Of the submission whose export is scored."""
    precision: Literal["bf16", "fp16", "fp32"] = "fp32"
    most_rows: int
    """Of the held-out rows, how many are answered. The loss is of all."""
    tasks: tuple[str, ...] = ()
    task_folder: str | None = None
    """With lm-eval tasks of the user's own."""
    task_limit: int | None = None


class Score(Record):
    loss: float | None = None
    """The mean over the held-out answers' tokens. With preferences, the chosen answers'."""
    exact_match: float | None = None
    """None for plain text, which has no answers."""
    prefers_chosen: float | None = None
    """The share of pairs whose chosen answer has the higher mean log-probability."""


class Sample(Record):
    prompt: str
    expected: str
    base: str
    tuned: str


class Scores(Record):
    rows: int = 0
    base: Score = Score()
    tuned: Score = Score()
    samples: list[Sample] = []
    tasks: dict[str, dict[str, dict[str, float]]] = {}
    """For each task, lm-eval's metrics of `base` and of `tuned`."""

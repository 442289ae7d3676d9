"""Fills an examined file with one run's values, by the rules of Hugging Face's Trainer."""

from dataclasses import dataclass
from typing import Any

from zerolab.lab.problems import Problem, either
from zerolab.lab.run_schema import Precision, Run
from zerolab.plan.deepspeed import rules
from zerolab.plan.deepspeed.batch import replicas
from zerolab.plan.deepspeed.draft import (
    ACCUMULATION,
    AUTO,
    GLOBAL_BATCH,
    LEARNING_RATE,
    MICRO_BATCH,
    OFFLOAD_OPTIMIZER,
    OFFLOAD_PARAM,
    PEAK_RATE,
    STAGE,
    TOTAL_STEPS,
    WARMUP_STEPS,
    WEIGHT_DECAY,
    Draft,
    copied,
    shown,
)
from zerolab.plan.deepspeed.examining import BY_HIDDEN_SIZE, HALVES, Examined
from zerolab.plan.deepspeed.optimizers import optimizer_name

DEFAULT_HIDDEN_SIZE = 4096
DEFAULT_TOTAL_STEPS = 1000
_RUN = Run(model="any", data="any")


@dataclass(frozen=True)
class Values:
    """None takes a default, with a note. A rate, decay or clipping that the file pins stays."""

    workers: int
    micro_batch: int
    accumulation: int
    precision: Precision | None = None
    hidden_size: int | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    gradient_clipping: float | None = None
    total_steps: int | None = None
    warmup_steps: int | None = None


@dataclass(frozen=True)
class Resolved:
    config: dict[str, Any]
    """Fit for DeepSpeed if neither this nor the examined file has problems."""
    problems: list[Problem]
    """These and the notes add to the examined file's, and repeat none of them."""
    notes: list[str]
    total_steps_is_default: bool
    """Whether `scheduler.params.total_num_steps` still wants the run's real length."""


def resolve(examined: Examined, values: Values) -> Resolved:
    draft = Draft(copied(examined.config), examined.written)
    steps_unknown = values.total_steps is None and draft.get(TOTAL_STEPS) == AUTO
    _batch(draft, examined, values)
    precision = _precision(draft, examined, values.precision)
    _optimizer(draft, examined, values)
    _zero(draft, values.hidden_size)
    rules.check_filled(draft, precision, values.workers)
    return Resolved(draft.config, draft.problems, draft.notes, steps_unknown)


def _fill(draft: Draft, path: str, value: float | None, default: float) -> None:
    if draft.get(path) == AUTO:
        draft.put(path, default if value is None else value)
        if value is None:
            draft.note(path, f'only a run can settle "auto"; the default is {default}')


def _add(draft: Draft, path: str, value: float | None, remark: str = "") -> None:
    if value is not None and draft.get(path) is None:
        draft.put(path, value)
        draft.note(path, f"is not in the file, and became {shown(value)}{remark}")


def _batch(draft: Draft, examined: Examined, values: Values) -> None:
    total = replicas(examined, values.workers) * values.micro_batch * values.accumulation
    batch = {
        GLOBAL_BATCH: total,
        MICRO_BATCH: values.micro_batch,
        ACCUMULATION: values.accumulation,
    }
    for key, value in batch.items():
        if (pinned := draft.pinned(key)) not in (None, value):
            message = f"is {pinned}, and the run's is {value}"
            draft.problem(key, message, f'use {value} or "auto"')
        draft.put(key, value)


def _precision(draft: Draft, examined: Examined, asked: Precision | None) -> Precision:
    precision = asked or examined.precisions[0]
    if precision not in examined.precisions:
        half = examined.precision if examined.precision in HALVES else precision
        message = f"the file allows {either(examined.precisions)}, and the run uses {precision}"
        draft.problem(f"{half}.enabled", message, 'set bf16.enabled and fp16.enabled to "auto"')
    for half in HALVES:
        path = f"{half}.enabled"
        if half == precision and draft.get(path) is None:
            draft.note(path, "is not in the file, and became true for this run")
        elif half == precision and draft.get(path) == AUTO and not asked:
            draft.note(path, 'only a run can settle "auto"; the default is true')
        draft.put(path, half == precision)
    return precision


def _optimizer(draft: Draft, examined: Examined, values: Values) -> None:
    rate = values.learning_rate if examined.learning_rate is None else examined.learning_rate
    _fill(draft, LEARNING_RATE, rate, _RUN.learning_rate)
    _fill(draft, PEAK_RATE, rate, _RUN.learning_rate)
    _fill(draft, WEIGHT_DECAY, values.weight_decay, _RUN.weight_decay)
    _fill(draft, "gradient_clipping", values.gradient_clipping, _RUN.gradient_clipping)
    _fill(draft, TOTAL_STEPS, values.total_steps, DEFAULT_TOTAL_STEPS)
    # DeepSpeed refuses a warm-up of no steps.
    warmup = values.warmup_steps
    _fill(draft, WARMUP_STEPS, None if warmup is None else max(1, warmup), 1)

    # Left out, these would be DeepSpeed's or the optimizer's own defaults, whatever the run says.
    clipping = values.gradient_clipping
    clipping = _RUN.gradient_clipping if clipping is None else clipping
    _add(draft, "gradient_clipping", clipping, "; 0 turns it off")
    if optimizer_name(draft):
        _add(draft, LEARNING_RATE, draft.get(PEAK_RATE, rate))
        _add(draft, WEIGHT_DECAY, values.weight_decay)
    else:
        draft.pop("optimizer")
        draft.note("optimizer", "is not set, so the training code supplies one; zerolab's is AdamW")


def _zero(draft: Draft, hidden_size: int | None) -> None:
    draft.put(STAGE, draft.get(STAGE, 0))
    hidden = hidden_size or DEFAULT_HIDDEN_SIZE
    sizes = (hidden**2, int(0.9 * hidden * hidden), 10 * hidden)
    for path, size in zip(BY_HIDDEN_SIZE, sizes, strict=True):
        if draft.get(path) == AUTO:
            draft.put(path, size)
            if not hidden_size:
                text = f'"auto" became {size}, for a default hidden size of {hidden}'
                draft.note(path, f"{text}, as the model's is not known")
    for block in OFFLOAD_OPTIMIZER, OFFLOAD_PARAM:
        if draft.device(block):
            _add(draft, f"{block}.pin_memory", True, ", DeepSpeed's default")

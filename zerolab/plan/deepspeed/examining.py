"""What can be said of a DeepSpeed file before anything is known about the run."""

from dataclasses import dataclass
from typing import Any

from zerolab.lab.problems import BadValueError, Problem
from zerolab.lab.run_schema import Precision
from zerolab.plan.deepspeed import rules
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
    join,
    shown,
)
from zerolab.plan.deepspeed.keys import TOP
from zerolab.plan.deepspeed.kinds import Block, Kind
from zerolab.plan.deepspeed.migrations import migrate
from zerolab.plan.deepspeed.optimizers import optimizer_block
from zerolab.plan.deepspeed.schedulers import check_scheduler, scheduler_block
from zerolab.plan.deepspeed.strays import report_stray

BY_HIDDEN_SIZE = (
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_prefetch_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
)
HALVES: tuple[Precision, ...] = ("bf16", "fp16")

# The keys whose "auto" waits for `resolve`.
_FROM_THE_RUN = {
    *(GLOBAL_BATCH, MICRO_BATCH, ACCUMULATION, "gradient_clipping", "bf16.enabled", "fp16.enabled"),
    *(LEARNING_RATE, PEAK_RATE, WEIGHT_DECAY, TOTAL_STEPS, WARMUP_STEPS, *BY_HIDDEN_SIZE),
}
_HUGGING_FACE_DEFAULTS = {
    "optimizer.params.betas": [0.9, 0.999],
    "optimizer.params.eps": 1e-8,
    "scheduler.params.warmup_min_lr": 0,
}


@dataclass(frozen=True)
class Examined:
    """From `stage` on, the fields are what the file pins: None if it is absent or "auto"."""

    config: dict[str, Any]
    """In today's spelling, without its faulty keys, and with "auto" where the run decides."""
    problems: list[Problem]
    notes: list[str]
    written: dict[str, str]
    """For each key that was migrated, what the file calls it."""
    precisions: tuple[Precision, ...]
    """Those that the file allows. The first is how it reads when no run says otherwise."""
    stage: int | None
    global_batch: int | None
    micro_batch: int | None
    accumulation: int | None
    precision: Precision | None
    learning_rate: float | None
    """The scheduler's peak if it has one, since that replaces the optimizer's rate."""
    weight_decay: float | None
    gradient_clipping: float | None


def examine(config: dict[str, Any]) -> Examined:
    """`config` is left as it is."""
    draft = Draft(copied(config))
    migrate(draft)
    top = {**TOP, "optimizer": optimizer_block(draft), "scheduler": scheduler_block(draft)}
    recognised = bool(draft.notes or draft.config.keys() & top)
    draft.config = _read_block(draft, "", draft.config, Block(top, strict=False))
    if config and not recognised and not draft.problems:
        draft.problem(
            next(iter(config)),
            "is not a setting of DeepSpeed, nor is any other key of this file",
            'name a DeepSpeed file, such as {"zero_optimization": {"stage": 2}}',
        )
    stage = draft.pinned(STAGE)
    if draft.get(STAGE) == AUTO:
        _choose_stage(draft)
    rules.check_file(draft)
    check_scheduler(draft)
    precisions = _precisions(draft)
    peak = draft.pinned(PEAK_RATE)
    return Examined(
        config=draft.config,
        problems=draft.problems,
        notes=draft.notes,
        written=draft.written,
        precisions=precisions,
        stage=stage,
        global_batch=draft.pinned(GLOBAL_BATCH),
        micro_batch=draft.pinned(MICRO_BATCH),
        accumulation=draft.pinned(ACCUMULATION),
        precision=precisions[0] if len(precisions) == 1 else None,
        learning_rate=draft.pinned(LEARNING_RATE) if peak is None else peak,
        weight_decay=draft.pinned(WEIGHT_DECAY),
        gradient_clipping=draft.pinned("gradient_clipping"),
    )


def _read_block(draft: Draft, parent: str, content: dict[str, Any], block: Block) -> dict[str, Any]:
    result = {}
    if block.partial and (unchecked := [key for key in content if key not in block.keys]):
        draft.note(parent, f"passed on without a check: {', '.join(unchecked)}")
    for key, value in content.items():
        kind = block.keys.get(key)
        if kind is None and not block.partial:
            report_stray(draft, parent, block, key, value)
        elif (read := _read(draft, join(parent, key), value, kind or Kind())) is not None:
            result[key] = read
    return result


def _read(draft: Draft, path: str, value: Any, kind: Kind | Block) -> Any:
    """None leaves the key out."""
    if value is None and path != STAGE:  # which would silently turn ZeRO off
        draft.note(path, "is null, and is left out")
        return None
    if isinstance(value, str) and value.lower() == AUTO:
        return _auto(draft, path, kind)
    if isinstance(value, list) and AUTO in value:
        draft.problem(path, 'nothing fills an "auto" inside a list', 'write "auto" for the list')
        return None
    if isinstance(kind, Block):
        if isinstance(value, dict):
            return _read_block(draft, path, value, kind)
        first = next(iter(kind.keys), "key")
        inner = shown(value) if first in ("enabled", "stage", "device", "type") else "..."
        draft.problem(path, f"{shown(value)} is not a block", f'write {{"{first}": {inner}}}')
        return None
    if isinstance(value, dict) and type(kind) is Kind:
        return {
            k: v for k in value if (v := _read(draft, join(path, k), value[k], kind)) is not None
        }
    try:
        read = kind.read(value)
    except BadValueError as error:
        draft.problem(path, str(error), error.fix)
        return None
    if read != value:
        draft.note(path, f"{shown(value)} is read as {shown(read)}")
    return read


def _auto(draft: Draft, path: str, kind: Kind | Block) -> Any:
    if path in _FROM_THE_RUN or path == STAGE:
        return AUTO
    if path in _HUGGING_FACE_DEFAULTS:
        default = copied(_HUGGING_FACE_DEFAULTS[path])
        draft.note(path, f'"auto" became {shown(default)}, Hugging Face\'s default')
        return default
    default = kind.default if isinstance(kind, Kind) else None
    if default is None:
        draft.note(path, '"auto" is left out, so that DeepSpeed\'s default applies')
    else:
        draft.note(path, f'"auto" became {shown(default)}, DeepSpeed\'s default')
    return default


def _choose_stage(draft: Draft) -> None:
    """DeepSpeed itself would read "auto" as stage 0, which nobody means by it."""
    if draft.device(OFFLOAD_PARAM) or draft.device(OFFLOAD_OPTIMIZER) == "nvme":
        draft.put(STAGE, 3)
        draft.note(STAGE, '"auto" became 3, which the offload needs')
    else:
        draft.put(STAGE, 2)
        draft.note(STAGE, '"auto" became 2, the default')


def _precisions(draft: Draft) -> tuple[Precision, ...]:
    flags = {half: draft.get(f"{half}.enabled") for half in HALVES}
    if enabled := [half for half in HALVES if flags[half] is True]:
        return (enabled[0],)
    absent = [half for half in HALVES if flags[half] is None]
    if auto := [half for half in HALVES if flags[half] == AUTO]:
        return (*auto, *absent, "fp32")
    if len(absent) == len(HALVES) and not draft.get("torch_autocast.enabled"):
        return ("fp32", *HALVES)
    return ("fp32",)

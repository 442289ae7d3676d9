"""Saves and restores a DeepSpeed engine, in a folder that every rank can write."""

import contextlib
import enum
import json
import shutil
import time
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from zerolab.training.contract import checkpoint_files, pausing
from zerolab.training.contract.folder import CHECKPOINT_FOLDER, CONTRACT_FOLDER
from zerolab.training.contract.jobs import Train
from zerolab.training.contract.resume_rules import layout
from zerolab.training.contract.spec import Contract, TrainContract
from zerolab.training.engine.ranks import from_first, is_first
from zerolab.training.errors import RunError
from zerolab.training.kernels.checks import note
from zerolab.training.model.architecture import inside_peft, tower_parameters
from zerolab.training.patches import resharding, swap_restore

_WRITER = ".writer"
# In each checkpoint, since a run may step down to another setting. Those of 0.1.0 have none.
_DS_CONFIG = "ds_config.json"


class Due(enum.IntEnum):
    NO = 0
    SAVE = 1
    PAUSE = 2
    """Save, and then stop."""


class Checkpoints:
    """Every rank must make the same calls."""

    def __init__(self, contract: TrainContract, steps: int) -> None:
        self._contract, self._steps = contract, steps
        self._folder = Path(contract.submission.folder, CHECKPOINT_FOLDER)
        self._token = uuid.uuid4().hex
        self._last = time.monotonic()
        self._found: Path | None = None
        # On the CPU, so that asking rank 0 for the time never waits for a GPU.
        self._group = torch.distributed.new_group(backend="gloo")

    def find(self) -> int:
        """Takes the folder over from any earlier start. Returns the steps already done."""
        submission, found = self._contract.submission, None
        if is_first() and not submission.trial:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / _WRITER).write_text(self._token)
            checkpoint_files.remove_drafts(self._folder)
            found = checkpoint_files.newest(checkpoint_files.candidates(submission))
        self._found = from_first(found)
        if (done := checkpoint_files.step_of(self._found) if self._found else 0) > self._steps:
            raise RunError(
                f"the checkpoint is of step {done}, and the run now has only {self._steps}; "
                "raise steps or epochs"
            )
        return done

    def restore(self, engine: Any) -> None:
        """What `find` has found."""
        if self._found:
            self._restore(engine, self._found)
        self._last = time.monotonic()

    def restore_best(self, engine: Any, step: int) -> None:
        """For the export. The engine is at `step`."""
        submission = self._contract.submission
        best = from_first(checkpoint_files.to_export(submission, True) if is_first() else None)
        if best and (found := checkpoint_files.step_of(best)) != step:
            note(f"step {found} has the lowest held-out loss, and is exported")
            self._restore(engine, best)

    def _restore(self, engine: Any, found: Path) -> None:
        contract = self._contract
        own = found.parent == self._folder
        old = contract if own else Contract.read(found.parents[1] / CONTRACT_FOLDER).of_kind(Train)
        if (found / _DS_CONFIG).exists():
            old = Contract(old.run, json.loads((found / _DS_CONFIG).read_bytes()))
        elif tower_parameters(inside_peft(engine.module)):
            # 0.1.0 trained such a model with its towers, or as a class without them.
            return _load(engine, found, old.run.workers)
        # The state of stage 0 is not split, and that on NVMe may only be split as it was.
        is_fixed = swap_restore.uses_nvme(engine) or not engine.zero_optimization_stage()
        is_alike = is_fixed or layout(old) == layout(contract)
        return _load(engine, found, None if is_alike else old.run.workers)

    def due(self, step: int) -> Due:
        if self._contract.submission.trial:
            return Due.NO
        if step == self._steps:
            return Due.SAVE
        torch.distributed.broadcast(due := torch.tensor([self._due_here(step)]), 0, self._group)
        return Due(int(due))

    def _due_here(self, step: int) -> Due:
        run = self._contract.run
        if is_first() and pausing.is_asked(self._folder.parent):
            return Due.PAUSE
        is_late = time.monotonic() - self._last > run.checkpoint_minutes * 60
        return Due.SAVE if is_late or step % run.checkpoint_steps == 0 else Due.NO

    def save(self, engine: Any, step: int) -> None:
        with self._explained(step):
            draft = _write(engine, self._folder, step)
            if is_first():
                # Ranks that were given up for lost, as on a node that was cut off, may live on.
                if (self._folder / _WRITER).read_text() != self._token:
                    shutil.rmtree(draft, ignore_errors=True)
                    raise RunError("this submission has been started again elsewhere")
                (draft / f"step-{step}" / _DS_CONFIG).write_text(
                    self._contract.files()[_DS_CONFIG], encoding="utf-8"
                )
                run = self._contract.run
                checkpoint_files.commit(draft, step, run.keep_checkpoints, run.keep_best)
        self._last = time.monotonic()

    @contextlib.contextmanager
    def _explained(self, step: int) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            # torch.save does not pass on why a write failed.
            if not isinstance(error, OSError) and "inline_container" not in str(error):
                raise
            free = shutil.disk_usage(self._folder).free / 2**30
            reason = getattr(error, "strerror", None) or "a write failed"
            raise RunError(
                f"step {step} could not be saved ({reason}), with {free:.1f} GiB free in "
                f"{self._folder}; make room there, or lower keep_checkpoints"
            ) from None


def _rebuilds_weights(engine: Any) -> bool:
    """Stages 1 and 2 would save the weights beside the optimizer's fp32 copy of them. They are one
    buffer, which rank 0 would copy whole to the host, and every rank would read back whole."""
    return engine.zero_optimization_stage() in (1, 2)


def _write(engine: Any, folder: Path, step: int) -> Path:
    """To a new draft, so that no two attempts' shards can end up in one checkpoint."""
    draft = from_first(checkpoint_files.new_draft(folder))
    # DeepSpeed's own switch misses the second name of a tied weight.
    needless = [
        name
        for name, parameter in engine.module.named_parameters(remove_duplicate=False)
        if not parameter.requires_grad or _rebuilds_weights(engine)
    ]

    def leave_out(_module: object, state: dict[str, Any], *_: object) -> None:
        for name in needless:
            state.pop(name, None)

    with engine.module.register_state_dict_post_hook(leave_out):
        engine.save_checkpoint(str(draft), tag=f"step-{step}", exclude_frozen_parameters=True)
    torch.distributed.barrier()
    return draft


def _load(engine: Any, checkpoint: Path, old_workers: int | None) -> None:
    """With `old_workers`, the state is laid out otherwise, and is sorted out by name."""
    folder, tag = checkpoint.parent, checkpoint.name
    with _keeping_settings(engine):
        if old_workers:
            resharding.load(engine, checkpoint, old_workers)
            loaded = True
        elif swap_restore.uses_nvme(engine):
            loaded = swap_restore.load(engine, folder, tag)
        else:
            # Not strict, for what `_write` leaves out. Frozen weights came from the model's files.
            loaded = engine.load_checkpoint(str(folder), tag=tag, load_module_strict=False)[0]
    if not loaded:
        raise RunError(f"DeepSpeed could not load {checkpoint}")
    if _rebuilds_weights(engine):
        engine.optimizer.update_lp_params()


@contextlib.contextmanager
def _keeping_settings(engine: Any) -> Iterator[None]:
    """A load brings back the old rate, clipping and schedule, whatever the run says now."""
    groups = [dict(group) for group in engine.optimizer.param_groups]
    scheduler, engine.lr_scheduler = engine.lr_scheduler, None
    yield
    for group, own in zip(engine.optimizer.param_groups, groups, strict=True):
        group.update({key: value for key, value in own.items() if key != "params"})
    if hasattr(engine.optimizer, "clip_grad"):
        engine.optimizer.clip_grad = engine.gradient_clipping()
    engine.lr_scheduler = scheduler
    with warnings.catch_warnings(action="ignore"):  # that no optimizer step comes between
        for _ in range(engine.global_steps - engine.skipped_steps if scheduler else 0):
            scheduler.step()

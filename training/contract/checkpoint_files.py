"""The checkpoints that a submission has on disk. Needs no torch."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

from zerolab.training.contract.folder import CHECKPOINT_FOLDER, EVALUATION_FILE
from zerolab.training.contract.records import Submission

COMPLETE = "complete"
"""Lists the size of each file."""
DRAFT_PREFIX = ".partial-"


def is_checkpoint(name: str) -> bool:
    return bool(re.fullmatch(r"step-\d+", name))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def complete(folder: Path) -> list[Path]:
    """Oldest first."""
    markers = folder.glob(f"step-*/{COMPLETE}")
    return sorted((m.parent for m in markers if is_checkpoint(m.parent.name)), key=step_of)


def damage(checkpoint: Path) -> str:
    """What has happened to its files since they were saved, if anything."""
    for name, size in json.loads((checkpoint / COMPLETE).read_bytes()).items():
        if not (file := checkpoint / name).exists():
            return f"{file} is missing"
        if (found := file.stat().st_size) != size:
            return f"{file} has {found} of its {size} bytes"
    return ""


def candidates(submission: Submission) -> list[Path]:
    """Its own checkpoints, and those of the submission that it resumes. Oldest first."""
    folders = filter(None, (submission.resumes, submission.folder))
    found = (each for folder in folders for each in complete(Path(folder, CHECKPOINT_FOLDER)))
    wanted = (each for each in found if submission.resumes_step in (None, step_of(each)))
    return sorted(wanted, key=step_of)


def newest(checkpoints: list[Path]) -> Path | None:
    return next((found for found in reversed(checkpoints) if not damage(found)), None)


def held_out_losses(evaluations: bytes) -> dict[int, float]:
    """By step, from evaluation.jsonl. A loss that was no number counts as endless."""
    losses = {}
    for text in evaluations.splitlines():
        with contextlib.suppress(ValueError):  # a kill has cut the line
            line = json.loads(text)
            losses[line["step"]] = float("inf") if line["loss"] is None else line["loss"]
    return losses


def evaluations_in(submission_folder: Path) -> dict[int, float]:
    file = submission_folder / EVALUATION_FILE
    return held_out_losses(file.read_bytes()) if file.exists() else {}


def best_step(steps: Iterable[int], losses: dict[int, float]) -> int | None:
    """The earliest of those with the lowest held-out loss."""
    return min(sorted(losses.keys() & steps), key=losses.__getitem__, default=None)


def best(checkpoints: list[Path], submission_folder: Path) -> Path | None:
    whole = {step_of(found): found for found in checkpoints if not damage(found)}
    step = best_step(whole, evaluations_in(submission_folder))
    return None if step is None else whole[step]


def to_export(submission: Submission, keeps_best: bool) -> Path | None:
    """Once training has ended."""
    found = candidates(submission)
    return (best(found, Path(submission.folder)) if keeps_best else None) or newest(found)


def new_draft(folder: Path) -> Path:
    return folder / f"{DRAFT_PREFIX}{uuid.uuid4().hex}"


def commit(draft: Path, step: int, keep: int, keeps_best: bool = False) -> None:
    """Moves what DeepSpeed saved into place. Only then do older checkpoints go."""
    folder, saved = draft.parent, draft / f"step-{step}"
    files = [file for file in saved.rglob("*") if file.is_file()]
    sizes = {str(file.relative_to(saved)): file.stat().st_size for file in files}
    (saved / COMPLETE).write_text(json.dumps(sizes))
    for path in *files, saved / COMPLETE, saved:
        _flush(path)
    # One of this step or a later one was damaged, or the run would have gone on from it.
    shutil.rmtree(folder / saved.name, ignore_errors=True)
    for entry in sorted(draft.iterdir(), key=lambda entry: entry != saved):
        entry.replace(folder / entry.name)
    _flush(folder)
    draft.rmdir()
    so_far = [found for found in complete(folder) if step_of(found) <= step]
    spared = best(so_far, folder.parent) if keeps_best else None
    for old in (found for found in so_far[:-keep] if found != spared):
        shutil.rmtree(old.rename(new_draft(folder)))


def remove_drafts(folder: Path) -> None:
    for draft in folder.glob(f"{DRAFT_PREFIX}*"):
        shutil.rmtree(draft, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

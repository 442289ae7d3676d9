"""Submissions' checkpoints, and which of them may go."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

from zerolab.jobs.backends.base import Backend
from zerolab.jobs.submissions import resumed_by, submitted_run, user_of
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.training.contract import checkpoint_files
from zerolab.training.contract.folder import CHECKPOINT_FOLDER, EVALUATION_FILE, RESULT_FILE


@dataclass(frozen=True)
class Checkpoint:
    run: str
    submission: str
    user: str
    step: int | None
    """None for what a save that was cut off has left."""
    path: str
    size_bytes: int
    modified: float
    needed: str
    """`in use` by a job that runs or waits; `to resume` one that did not succeed; or empty."""


def list_checkpoints(backend: Backend, which: str | None) -> list[Checkpoint]:
    """Largest first."""
    files, active = backend.files, backend.active()
    in_use = {ref.folder for ref in active} | {resumed_by(files, ref) for ref in active}
    found = []
    for ref in backend.submissions(which):
        folder = f"{ref.folder}/{CHECKPOINT_FOLDER}"
        if not (entries := files.ask("sizes", path=folder)["folders"]):
            continue
        steps = {
            entry["name"]: checkpoint_files.step_of(Path(entry["name"]))
            for entry in entries
            if checkpoint_files.is_checkpoint(entry["name"])
            and files.stat(f"{folder}/{entry['name']}/{checkpoint_files.COMPLETE}")
        }
        result = json.loads(files.tail(f"{ref.folder}/{RESULT_FILE}") or "{}")
        last = None if result.get("status") == "succeeded" else max(steps.values(), default=None)
        best = None
        if last and submitted_run(files, ref).get("keep_best"):
            losses = checkpoint_files.held_out_losses(files.tail(f"{ref.folder}/{EVALUATION_FILE}"))
            best = checkpoint_files.best_step(steps.values(), losses)
        user = user_of(files, ref)
        for entry in entries:
            step = steps.get(entry["name"])
            needed = "to resume" if step is not None and step in (last, best) else ""
            checkpoint = Checkpoint(
                run=ref.run,
                submission=ref.id,
                user=user,
                step=step,
                path=f"{folder}/{entry['name']}",
                size_bytes=entry["size"],
                modified=entry["modified"],
                needed="in use" if ref.folder in in_use else needed,
            )
            found.append(checkpoint)
    return sorted(found, key=lambda checkpoint: -checkpoint.size_bytes)


def prunable(
    checkpoints: list[Checkpoint], user: str, older_than_s: int, resumable: bool
) -> list[Checkpoint]:
    """A member prunes only their own."""
    allowed = ("", "to resume") if resumable else ("",)
    return [
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.needed in allowed
        and user in (ADMINISTRATOR, checkpoint.user)
        and (not older_than_s or checkpoint.modified < time.time() - older_than_s)
    ]

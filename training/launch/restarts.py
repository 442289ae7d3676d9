"""Counts a job's starts, so that one which keeps failing is given up."""

from pathlib import Path

from zerolab.training.contract import checkpoint_files
from zerolab.training.contract.folder import STARTS_FILE
from zerolab.training.contract.spec import Contract


def newest_step(contract: Contract) -> int:
    found = checkpoint_files.newest(checkpoint_files.candidates(contract.submission))
    return checkpoint_files.step_of(found) if found else 0


def may_start(contract: Contract) -> bool:
    """Counts the starts from the newest checkpoint, in a file, which outlives the head."""
    step = str(newest_step(contract))
    with Path(contract.submission.folder, STARTS_FILE).open("a+") as stream:
        stream.write(f"{step}\n")
        stream.seek(0)
        starts = stream.read().split()
    # The very first start is no restart.
    return starts[1:].count(step) <= contract.run.max_restarts


def gave_up(contract: Contract, message: str) -> str:
    restarts = contract.run.max_restarts
    return f"after {restarts} restart(s) with no new checkpoint: {message}" if restarts else message

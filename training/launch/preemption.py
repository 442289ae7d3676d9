"""The preStop hook of a job that may be preempted: its pods stay until the run has saved.

python -m zerolab.training.launch.preemption head|worker
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

from zerolab.training.contract import events, pausing
from zerolab.training.contract.events import Phase
from zerolab.training.contract.folder import PAUSE_FILE, PAUSED_FILE, RESULT_FILE
from zerolab.training.contract.spec import MOUNT_PATH, Contract
from zerolab.training.launch import fencing

# If the head has not asked by then, only this worker is being deleted.
_HEAD_S = 10
_POLL_S = 0.5


def _wait_until(is_over: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not is_over() and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return is_over()


def hold_on(folder: Path, is_head: bool) -> None:
    def has_nothing_to_lose() -> bool:
        is_working = any(event.phase.is_work for event in events.read(folder)[-1:])
        return not is_working or any((folder / n).exists() for n in (PAUSED_FILE, RESULT_FILE))

    if (folder / RESULT_FILE).exists():
        return
    if is_head:
        if fencing.holds(folder):  # or its program has not begun, or goes on in another pod
            # Also of a job that saves nothing: its next start then counts against no limit.
            (folder / PAUSE_FILE).touch()
            _wait_until(lambda: has_nothing_to_lose() or not fencing.holds(folder), pausing.GRACE_S)
        fencing.leave(folder)
        if fencing.holds(folder):
            events.record(folder, Phase.WAITING)
    elif _wait_until(lambda: pausing.is_asked(folder) or has_nothing_to_lose(), _HEAD_S):
        _wait_until(has_nothing_to_lose, pausing.GRACE_S)


if __name__ == "__main__":
    hold_on(Path(Contract.read(Path(MOUNT_PATH)).submission.folder), sys.argv[1] == "head")

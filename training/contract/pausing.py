"""Saving on demand: a file in the submission's folder asks a run to save a checkpoint and wait.

Whoever asked then takes the pods away. A start that follows is not counted as a restart.
"""

import time
from pathlib import Path

from zerolab.training.contract.folder import PAUSE_FILE, PAUSED_FILE

GRACE_S = 120
"""How long a preempted run has for its checkpoint."""
# Nobody may come, as after a Ctrl-C on `zerolab node drain`. The run then goes on.
_PATIENCE_S = 900
_POLL_S = 2


def is_asked(folder: Path) -> bool:
    return (folder / PAUSE_FILE).exists()


def wait(folder: Path, step: int) -> None:
    """Answers with the step of the newest checkpoint. Returns if the request is taken back."""
    print(f"paused at step {step}", flush=True)
    (draft := folder / f".partial-{PAUSED_FILE}").write_text(str(step))
    draft.replace(folder / PAUSED_FILE)
    deadline = time.monotonic() + _PATIENCE_S
    while is_asked(folder) and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def end(folder: Path) -> bool:
    """Returns whether the run had been asked to pause."""
    was_asked = is_asked(folder)
    for name in PAUSED_FILE, PAUSE_FILE:
        (folder / name).unlink(missing_ok=True)
    return was_asked

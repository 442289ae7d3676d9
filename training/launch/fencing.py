"""Only one pod at a time may act for a submission.

A Ray head lives on for 30 s after it was deleted, and for longer on a node that is cut off. It must
not take the loss of its workers for the job's end, nor start ranks beside those of its successor.
"""

import os
import threading
from pathlib import Path

from zerolab.training.contract.folder import LEFT_PREFIX, POD_FILE

POD_VARIABLE = "ZEROLAB_POD"


def _this_pod() -> str:
    """Empty with --here, where a submission starts only once."""
    return os.environ.get(POD_VARIABLE, "")


def _holder(folder: Path) -> str:
    return file.read_text("utf-8") if (file := folder / POD_FILE).exists() else ""


def _has_left(folder: Path) -> bool:
    return (folder / f"{LEFT_PREFIX}{_this_pod()}").exists()


def claim(folder: Path) -> None:
    if _this_pod() and not _has_left(folder):
        (folder / POD_FILE).write_text(_this_pod(), encoding="utf-8")
    halt_if_fenced(folder)


def holds(folder: Path) -> bool:
    return _holder(folder) == _this_pod()


def leave(folder: Path) -> None:
    (folder / f"{LEFT_PREFIX}{_this_pod()}").touch()


def is_fenced(folder: Path) -> bool:
    # No holder is known if the disk was full, and that must still be reported.
    return _has_left(folder) or _holder(folder) not in ("", _this_pod())


def halt_if_fenced(folder: Path) -> None:
    """Waits for the pod's end. If it exited, KubeRay could take that for the job's outcome."""
    if is_fenced(folder):
        threading.Event().wait()

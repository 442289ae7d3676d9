"""The folder that a submission swaps to under NVMe offload. Needs no torch."""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from zerolab.training.contract.spec import SCRATCH_PATH, Contract, TrainContract
from zerolab.training.errors import RunError

_PREFIX = ".zerolab-swap-"


def swaps(contract: Contract) -> list[str]:
    """The offload blocks that go to NVMe."""
    zero = contract.ds_config.get("zero_optimization", {})
    blocks = ("offload_optimizer", "offload_param")
    return [key for key in blocks if (zero.get(key) or {}).get("device") == "nvme"]


def swap_folder(contract: Contract) -> Path | None:
    """None if the run swaps nothing."""
    if not swaps(contract):
        return None
    run, submission = contract.run, contract.submission
    disk = Path(SCRATCH_PATH) if run.pods else Path(submission.folder).parent
    return disk / f"{_PREFIX}{run.name}-{submission.id}"


@contextlib.contextmanager
def swapping(contract: TrainContract) -> Iterator[TrainContract]:
    """The contract with `nvme_path` set to the submission's folder, which the last rank removes."""
    if (folder := swap_folder(contract)) is None:
        yield contract
        return
    zero = dict(contract.ds_config["zero_optimization"])
    for key in swaps(contract):
        zero[key] = {**zero[key], "nvme_path": str(folder)}
        # It saves a little at the start, and fails unless a parameter buffer holds a sub-group.
        zero[key].pop("fast_init", None)
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_unused, folder.parent)
        _remove_unused(folder.parent)  # a pod that was killed has left its files
        try:
            with _locked(folder.parent, fcntl.LOCK_EX):
                folder.mkdir(exist_ok=True)
                stack.enter_context(_locked(folder, fcntl.LOCK_SH))
        except OSError as error:
            raise RunError(
                f"NVMe offload cannot write to {folder.parent}: {error.strerror}; "
                "give the workers a scratch disk there, or offload to the CPU"
            ) from None
        yield Contract(contract.run, {**contract.ds_config, "zero_optimization": zero})


def remove_after_ranks(folder: Path, timeout_s: float) -> None:
    """For a run that was stopped. Its ranks go on writing for a moment after Ray has gone."""
    deadline = time.monotonic() + timeout_s
    while folder.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
        _remove_unused(folder.parent)


def _remove_unused(disk: Path) -> None:
    """A rank holds a lock on its folder, and the kernel drops that however the rank ends."""
    with contextlib.suppress(OSError), _locked(disk, fcntl.LOCK_EX):
        for folder in disk.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(folder)


@contextlib.contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)

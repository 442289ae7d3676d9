"""Runs the same entrypoint with Ray on this computer. No cluster, Pulumi or root."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from zerolab.errors import UsageError
from zerolab.jobs.backends.ray_settings import NO_METADATA_FILE, RAY_VARIABLES
from zerolab.jobs.storage import inputs
from zerolab.jobs.storage.files import LocalFiles
from zerolab.jobs.submissions import (
    Ref,
    State,
    has_unsaved_steps,
    new_id,
    once_started,
    recorded_state,
    write_result,
)
from zerolab.lab.stack import Stack
from zerolab.training.contract import trackers
from zerolab.training.contract.folder import (
    CONTRACT_FOLDER,
    PAUSE_FILE,
    RESULT_FILE,
)
from zerolab.training.contract.records import Submission
from zerolab.training.contract.results import Result
from zerolab.training.contract.scratch import remove_after_ranks, swap_folder
from zerolab.training.contract.spec import Contract

_POLL_S = 0.5
_STOP_S = 20
_RUNNING = ".running"
_STOPPING = ".stopping"


def has_ended(ref: Ref) -> bool:
    """True also for a submission that left no result, as after a power cut."""
    try:
        with FileLock(Path(ref.folder, _RUNNING), timeout=0):
            return True
    except Timeout:
        return False


def require_extra(what: str) -> None:
    if not all(map(importlib.util.find_spec, ("ray", "deepspeed", "transformers"))):
        raise UsageError(
            f"{what} here needs zerolab's [train] extra",
            'pip install "zerolab[train] @ git+URL", or ".[train]" in a clone',
        )


def prepare(
    stack: Stack,
    contract: Contract,
    root: Path,
    trial_of: str = "",
    resumes: Ref | None = None,
) -> Ref:
    """Checks the run's inputs, and writes its contract to a new folder under `root`.

    `trial_of` names the run of which this is only a timed variant.
    """
    require_extra("training")
    named = contract.run.inputs_as_written(trial_of, bool(resumes))
    for tracker in named.trackers:
        if secret := trackers.missing_secret(tracker):
            variable = trackers.SECRETS[secret]
            raise UsageError(f"report_to: {tracker} needs {variable}", "set that variable")
    own = {"trial": bool(trial_of), "resumes": resumes.folder if resumes else None}
    return prepare_job(contract, root, inputs.find_here(stack, named, root) | own)


def prepare_job(contract: Contract, root: Path, paths: dict[str, Any]) -> Ref:
    """`paths` are fields of its `Submission`."""
    ref = Ref(contract.run.name, new_id(), str(root))
    submission = Submission(id=ref.id, folder=ref.folder, **paths)
    contract.with_run(submission=submission, pods=None).write(Path(ref.folder, CONTRACT_FOLDER))
    return ref


def run_here(ref: Ref) -> Generator[State, None, None]:
    """The state until the run has ended. Closing the generator stops the run."""
    folder = Path(ref.folder)
    swap = swap_folder(Contract.read(folder / CONTRACT_FOLDER))
    # Not under TMPDIR: Ray's sockets go in here, and their paths may have only 107 characters.
    with (
        FileLock(folder / _RUNNING),
        tempfile.TemporaryDirectory(
            prefix="zerolab-", dir="/tmp", ignore_cleanup_errors=True
        ) as home,
    ):
        Path(home, NO_METADATA_FILE).write_text("{}")
        process = subprocess.Popen(
            [sys.executable, "-m", "zerolab.training.entrypoint", folder / CONTRACT_FOLDER],
            cwd=home,
            env=_environment(home),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        outcome = Result(status="stopped")
        try:
            while not _ends_within(process, _POLL_S):
                if (state := state_here(ref)).status == "stopped":  # by `zerolab stop --here`
                    break
                if state.ended:
                    continue
                yield state
                if (folder / _STOPPING).exists() and not has_unsaved_steps(LocalFiles(), state):
                    write_result(LocalFiles(), ref, outcome)
            error = f"the entrypoint ended with status {process.returncode}, and left no result"
            outcome = Result(status="failed", error=error)
        finally:
            if not (folder / RESULT_FILE).exists():
                write_result(LocalFiles(), ref, outcome)
            process.terminate()  # Ray takes down its own processes on this
            _ends_within(process, _STOP_S)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if swap:
                remove_after_ranks(swap, _STOP_S)
    yield state_here(ref)


def stop_once_saved(ref: Ref) -> bool:
    """Asks for that. Returns False if there is nothing to save, or if it was asked before."""
    files = LocalFiles()
    if Path(ref.folder, _STOPPING).exists() or not has_unsaved_steps(files, state_here(ref)):
        return False
    Path(ref.folder, _STOPPING).touch()
    files.write(f"{ref.folder}/{PAUSE_FILE}", "")
    return True


def state_here(ref: Ref) -> State:
    try:
        state = recorded_state(LocalFiles(), ref)
    except ValueError:
        message = f"{ref.folder}/{RESULT_FILE} is damaged"
        raise UsageError(message, "remove it to see the rest") from None
    return once_started(LocalFiles(), state) if state.events and not state.ended else state


def _ends_within(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _environment(home: str) -> dict[str, str]:
    from huggingface_hub import constants

    return {
        **{key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"},
        **RAY_VARIABLES,
        "HOME": home,
        "HF_HOME": constants.HF_HOME,
        "RAY_TMPDIR": home,
        # Keeps every Ray process and gloo on loopback.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        # Under `uv run`, Ray would copy the project and install it again for each worker.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }

"""Runs the job in a contract folder, and writes its result.

python -m zerolab.training.entrypoint [FOLDER]
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from zerolab.training.contract import checkpoint_files, events, pausing
from zerolab.training.contract.events import Phase, Restart
from zerolab.training.contract.folder import CHECKPOINT_FOLDER, DATA_FILE, LOG_FILE, RESULT_FILE
from zerolab.training.contract.jobs import Evaluate, Script, Serve, Shell, Train
from zerolab.training.contract.results import DataReport, Result
from zerolab.training.contract.spec import MOUNT_PATH, Contract
from zerolab.training.errors import StoppedError
from zerolab.training.launch import fallbacks, fencing, log_filter, restarts
from zerolab.training.telemetry import failures, peaks

_RESULT_BYTES = 2**16


def main(contract_folder: Path) -> int:
    contract = Contract.read(contract_folder)
    folder = Path(contract.submission.folder)
    if (folder / RESULT_FILE).exists():  # the head was lost just as the run ended
        return int(
            Result.model_validate_json((folder / RESULT_FILE).read_bytes()).status != "succeeded"
        )
    folder.mkdir(parents=True, exist_ok=True)
    _copy_output_to(folder / LOG_FILE)
    draft = folder / f".partial-{RESULT_FILE}"
    stopped = ""
    try:
        fencing.claim(folder)
        draft.write_bytes(bytes(_RESULT_BYTES))  # keeps room to say that the disk is full
        error = _run(contract)
    except StoppedError as raised:
        error, stopped = "", str(raised)
    except Exception as raised:
        error = failures.explain_and_log(raised, contract).message
    fencing.halt_if_fenced(folder)
    checkpoint_files.remove_drafts(folder / CHECKPOINT_FOLDER)
    if error and (
        kept := checkpoint_files.newest(checkpoint_files.complete(folder / CHECKPOINT_FOLDER))
    ):
        error += f". --resume goes on from step {checkpoint_files.step_of(kept)}"
    counted = folder / DATA_FILE
    result = Result(
        status="failed" if error else "stopped" if stopped else "succeeded",
        error=error or stopped or None,
        export=contract.run.export,
        exported_step=None if error else _exported_step(contract),
        stepped_down=tuple(fallbacks.taken(contract)),
        data=DataReport.model_validate_json(counted.read_bytes()) if counted.exists() else None,
        time=round(time.time(), 2),
    )
    if memory := peaks.merge(contract):
        print(peaks.comparison(memory), flush=True)
    print(f"{result.status}: {result.error}" if result.error else result.status, flush=True)
    if not (folder / RESULT_FILE).exists():  # `zerolab stop` writes its own first
        draft.write_text(result.model_dump_json(), encoding="utf-8")
        draft.replace(folder / RESULT_FILE)
    return int(result.status != "succeeded")


def _exported_step(contract: Contract) -> int | None:
    keeps_best = isinstance(contract.run, Train) and contract.run.keep_best
    found = checkpoint_files.to_export(contract.submission, keeps_best)
    return checkpoint_files.step_of(found) if found else None


def _copy_output_to(log: Path) -> None:
    """Ray sends the workers' output here too, so the file has the whole run, and outlives it."""
    tee = subprocess.Popen([sys.executable, "-IS", log_filter.__file__, log], stdin=subprocess.PIPE)
    assert tee.stdin
    for stream in sys.stdout, sys.stderr:
        os.dup2(tee.stdin.fileno(), stream.fileno())


def _run(contract: Contract) -> str:
    """Returns why it failed, if it did. Each kind imports only the libraries that it needs."""
    folder = Path(contract.submission.folder)
    before, cause = events.read(folder), "it was paused, as for a node's maintenance"
    if not pausing.end(folder):
        lost = "the Ray head" if contract.run.needs_ray else "its pod"
        cause = f"{lost} was lost, or ran out of memory"
        if not restarts.may_start(contract):
            return restarts.gave_up(contract, f"{cause}; `kubectl describe node` may say why")
    elif before and before[-1].phase == Phase.WAITING:
        cause = "it was preempted"
    restart = Restart(step=restarts.newest_step(contract), cause=cause) if before else None
    events.record(folder, Phase.BEGUN, restart)
    match contract.run:
        case Train():
            from zerolab.training.launch import training

            return training.run(contract.of_kind(Train))
        case Script():
            from zerolab.training.launch import scripts

            return scripts.run(contract.of_kind(Script))
        case Serve():
            from zerolab.training.launch import serving

            return serving.run(contract.of_kind(Serve))
        case Evaluate():
            from zerolab.training.launch import evaluation

            return evaluation.run(contract.of_kind(Evaluate))
    from zerolab.training.interactive import session

    return session.run(contract.of_kind(Shell))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else MOUNT_PATH)))

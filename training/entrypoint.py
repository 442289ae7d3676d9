"""Trains the run in a contract folder with Ray Train and DeepSpeed.

python -m zerolab.training.entrypoint [FOLDER]
"""

import os
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Literal

from zerolab.training.contract import checkpoint_files, pausing
from zerolab.training.contract.folder import CHECKPOINT_FOLDER, LOG_FILE, RESULT_FILE, STARTS_FILE
from zerolab.training.contract.results import Result
from zerolab.training.contract.spec import MOUNT_PATH, Contract
from zerolab.training.errors import RunError
from zerolab.training.launch import takeover
from zerolab.training.model import download
from zerolab.training.telemetry import failures, peaks

# Ray Train says this every second when the dashboard is off.
_NOISE = "Failed to query Ray Train Controller actor state"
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
    try:
        draft.write_bytes(bytes(_RESULT_BYTES))  # keeps room to say that the disk is full
        error = _train(contract)
    except Exception as raised:
        error = _explained(raised, contract).message
    checkpoint_files.remove_drafts(folder / CHECKPOINT_FOLDER)
    if error and (
        kept := checkpoint_files.newest(checkpoint_files.complete(folder / CHECKPOINT_FOLDER))
    ):
        error += f". --resume goes on from step {checkpoint_files.step_of(kept)}"
    status: Literal["failed", "succeeded"] = "failed" if error else "succeeded"
    result = Result(status=status, error=error or None, export=contract.export)
    if memory := peaks.merge(contract):
        print(peaks.comparison(memory), flush=True)
    print(f"{result.status}: {result.error}" if result.error else result.status, flush=True)
    if not (folder / RESULT_FILE).exists():  # `zerolab stop` writes its own first
        draft.write_text(result.model_dump_json(), encoding="utf-8")
        draft.replace(folder / RESULT_FILE)
    return int(result.status != "succeeded")


def _copy_output_to(log: Path) -> None:
    """Ray sends the workers' output here too, so the file has the whole run, and outlives it."""
    script = 'grep --line-buffered --text -vF "$0" | tee -a "$1"'
    tee = subprocess.Popen(["sh", "-c", script, _NOISE, log], stdin=subprocess.PIPE)
    assert tee.stdin
    for stream in sys.stdout, sys.stderr:
        os.dup2(tee.stdin.fileno(), stream.fileno())


def _explained(error: Exception, contract: Contract) -> failures.Failure:
    failure = failures.explain(error, contract, peaks.merge(contract))
    if not failure.known:
        traceback.print_exception(error)
    return failure


def _train(contract: Contract) -> str:
    """Returns why it failed, if it did."""
    if not pausing.end(Path(contract.submission.folder)) and not _may_start(contract):
        return _gave_up(contract, "the Ray head was lost; `kubectl describe node` may say why")
    if contract.run.script:
        from zerolab.training.launch import scripts

        return scripts.run(contract, _model_folder(contract) if contract.run.model.name else None)
    if contract.run.serving:
        from zerolab.training.launch import ray_serve

        return ray_serve.run(contract)
    source, tokens = _prepare(contract)
    from zerolab.training.launch import ray_cluster, ray_ranks

    folder = Path(contract.submission.folder)
    with ray_cluster.connected(contract):
        while True:
            try:
                ray_ranks.fit(contract, source, tokens)
                # Ranks that have paused end too, but without an export.
                if contract.submission.trial or (folder / contract.export).exists():
                    return ""
                cause = "the pause is over"
            except Exception as error:
                failure = _explained(error, contract)
                if not failure.retryable:
                    return failure.message
                cause = failure.message
            if pausing.is_asked(folder):
                pausing.wait(folder, _newest_step(contract))
            elif not _may_start(contract):
                return _gave_up(contract, cause)
            pausing.end(folder)
            print(f"starting again: {cause}", flush=True)


def _newest_step(contract: Contract) -> int:
    found = checkpoint_files.newest(checkpoint_files.candidates(contract.submission))
    return checkpoint_files.step_of(found) if found else 0


def _may_start(contract: Contract) -> bool:
    """Counts the starts from the newest checkpoint, in a file, which outlives the head."""
    step = str(_newest_step(contract))
    with Path(contract.submission.folder, STARTS_FILE).open("a+") as stream:
        stream.write(f"{step}\n")
        stream.seek(0)
        starts = stream.read().split()
    # The very first start is no restart.
    return starts[1:].count(step) <= contract.run.max_restarts


def _gave_up(contract: Contract, message: str) -> str:
    restarts = contract.run.max_restarts
    return f"after {restarts} restart(s) with no new checkpoint: {message}" if restarts else message


def _model_folder(contract: Contract) -> Path:
    model, path = contract.run.model, contract.submission.model_path
    if path is None:
        return download.download(model)
    if model.kind == "hub":
        download.download_once(model, Path(path))
    return Path(path)


def _prepare(contract: Contract) -> tuple[Path, Path]:
    """Fetches the model and tokenises the data: once, and before any rank loads a weight."""
    from transformers import AutoConfig

    from zerolab.training.data import preparation

    run, source = contract.run, _model_folder(contract)
    limit = getattr(AutoConfig.from_pretrained(source), "max_position_embeddings", None)
    if limit and run.sequence_length > limit:
        raise RunError(
            f"{run.model.name} takes {limit} tokens; set sequence_length to at most that"
        )
    tokens = preparation.prepare(contract, source)
    takeover.take_over(contract, source, preparation.digest(tokens))
    return source, tokens


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else MOUNT_PATH)))

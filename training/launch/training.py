"""Runs a training job: prepares its inputs, starts its ranks, and restarts them if that helps."""

from pathlib import Path

from zerolab.training.contract import events, pausing
from zerolab.training.contract.events import Phase, Restart
from zerolab.training.contract.folder import LOG_FILE
from zerolab.training.contract.spec import TrainContract
from zerolab.training.errors import RunError
from zerolab.training.launch import fallbacks, fencing, restarts, takeover
from zerolab.training.model import download
from zerolab.training.telemetry import failures, trackers


def run(planned: TrainContract) -> str:
    """Returns why it failed, if it did."""
    source, tokens = _prepare(planned)
    from zerolab.training.launch import ray_cluster, ray_ranks

    folder = Path(planned.submission.folder)
    _enter(planned, Phase.RANKS)
    with ray_cluster.connected(planned), trackers.reporting(planned):
        while True:
            contract, log_start = fallbacks.current(planned), _log_bytes(folder)
            try:
                ray_ranks.fit(contract, source, tokens)
                # Ranks that have paused end too, but without an export.
                if contract.submission.trial or (folder / contract.run.export).exists():
                    return ""
                fencing.halt_if_fenced(folder)
                cause = "the pause is over"
            except Exception as error:
                fencing.halt_if_fenced(folder)
                failure = failures.explain_and_log(error, contract, log_start)
                if failure.shortage and (line := fallbacks.step_down(planned, failure.shortage)):
                    print(f"note: {line}", flush=True)
                    _record_restart(planned, failure.shortage)
                    continue
                if not failure.retryable:
                    return failure.message
                cause = failure.message
            if pausing.is_asked(folder):
                pausing.wait(folder, restarts.newest_step(contract))
            elif not restarts.may_start(contract):
                return restarts.gave_up(contract, cause)
            fencing.halt_if_fenced(folder)
            pausing.end(folder)
            print(f"starting again: {cause}", flush=True)
            _record_restart(planned, cause)


def _record_restart(contract: TrainContract, cause: str) -> None:
    restart = Restart(step=restarts.newest_step(contract), cause=cause.partition("\n")[0][:300])
    _enter(contract, Phase.RANKS, restart)


def _enter(contract: TrainContract, phase: Phase, restart: Restart | None = None) -> None:
    fencing.halt_if_fenced(folder := Path(contract.submission.folder))
    events.record(folder, phase, restart)


def _log_bytes(folder: Path) -> int:
    (log := folder / LOG_FILE).touch()
    return log.stat().st_size


def _prepare(contract: TrainContract) -> tuple[Path, Path]:
    """Fetches the model and tokenises the data: once, and before any rank loads a weight."""
    from transformers import AutoConfig

    from zerolab.training.data import preparation
    from zerolab.training.model.architecture import position_limit

    _enter(contract, Phase.MODEL)
    run, source = contract.run, download.model_folder(contract.run.model, contract.submission)
    _enter(contract, Phase.DATA)
    config = AutoConfig.from_pretrained(source)
    limit = position_limit(config)
    if limit and run.sequence_length > limit:
        raise RunError(
            f"{run.model.name} takes {limit} tokens; set sequence_length to at most that"
        )
    tokens = preparation.prepare(contract, source, limit)
    takeover.take_over(contract, source, preparation.digest(tokens))
    return source, tokens

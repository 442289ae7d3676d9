"""Steps down to a smaller setting when a run is out of memory. The planner has listed them."""

from pathlib import Path

from zerolab.training.contract.folder import FALLBACKS_FILE
from zerolab.training.contract.spec import Contract, TrainContract
from zerolab.training.telemetry import peaks


def taken(contract: Contract) -> list[str]:
    """What each step down so far has said. It is a file, which outlives the head."""
    file = Path(contract.submission.folder, FALLBACKS_FILE)
    return file.read_text("utf-8").splitlines() if file.exists() else []


def current(planned: TrainContract) -> TrainContract:
    if not (count := len(taken(planned))):
        return planned
    fallback = planned.run.fallbacks[count - 1]
    keys = ("gradient_checkpointing", "checkpointed_layers", "predicted")
    run = planned.with_run(**{key: getattr(fallback, key) for key in keys}).run
    return Contract(run, fallback.ds_config)


def step_down(planned: TrainContract, cause: str) -> str:
    """Returns what to tell the user, or nothing if no smaller setting is left."""
    if not (left := planned.run.fallbacks[len(taken(planned)) :]):
        return ""
    line = f"{cause}, so the run went on with {left[0].label}"
    peaks.forget(planned)
    with Path(planned.submission.folder, FALLBACKS_FILE).open("a", encoding="utf-8") as stream:
        stream.write(f"{line}\n")
    return line

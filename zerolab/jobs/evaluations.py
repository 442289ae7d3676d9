"""`zerolab eval` as a job: one process, with the fewest cards of a node that hold the model."""

import math
import secrets
from pathlib import Path

from zerolab.computer import inspect_computer
from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.backends.base import Backend
from zerolab.jobs.backends.cluster.submit import read_limits
from zerolab.jobs.exports import model_in
from zerolab.jobs.storage.snapshots import UPLOADS, snapshot
from zerolab.jobs.storage.transfer import Progress, put
from zerolab.jobs.submissions import Ref, State, training_contract
from zerolab.jobs.target import Target
from zerolab.lab.fields import name_with
from zerolab.lab.run_schema import Precision
from zerolab.models.lock import is_shared
from zerolab.models.model import Model
from zerolab.plan.fit.evaluation import evaluation_bytes
from zerolab.plan.fit.reservation import Wish, reserve
from zerolab.plan.fit.room import gib
from zerolab.plan.memory.serving import GPU_HOST_BYTES
from zerolab.plan.run_file import Limits, hardware_for
from zerolab.training.contract.evaluation import Comparison, Scores
from zerolab.training.contract.folder import MODEL_FOLDER, SCORES_FILE
from zerolab.training.contract.jobs import Evaluate
from zerolab.training.contract.spec import Contract, TrainContract


def require_held_out(trained: TrainContract) -> None:
    if not (trained.run.eval_data or trained.run.eval_fraction):
        raise UsageError(
            f"{trained.run.name} has held out no rows",
            "train it with eval_fraction: 0.05 or eval_data, or name --tasks",
        )


def place_tasks(backend: Backend, folder: str, is_lab: bool, progress: Progress) -> str:
    """Returns where the job finds the user's own tasks."""
    if is_lab and is_shared(folder):
        return snapshot(backend.files, folder, progress)
    if not (here := Path(folder).expanduser().absolute()).is_dir():
        raise UsageError(f"--task-folder: there is no folder {here}")
    if not is_lab:
        return str(here)
    put(backend.files, here, target := f"{UPLOADS}/tasks-{secrets.token_hex(8)}", False, progress)
    return target


def _in_precision(asked: Comparison, model: Model | None, precision: Precision) -> Comparison:
    overflows = precision == "fp16" and model and model.overflows_fp16
    return asked.model_copy(update={"precision": "fp32" if overflows else precision})


def start(target: Target, exported: State, asked: Comparison) -> Ref:
    with target.open() as backend:
        backend.require_in_own_space(exported.ref)
        trained, user = training_contract(backend.files, exported.ref), backend.user
        is_whole = exported.export == MODEL_FOLDER
        folder = (
            f"{exported.ref.folder}/{MODEL_FOLDER}" if is_whole else trained.submission.model_path
        )
        # An adapter's base has no folder if it is in Hugging Face's own cache.
        model = model_in(folder, backend.files.tail) if folder else None
    if target.lab is None:
        contract = _plan_here(trained, model, asked)
    else:
        contract = _plan_on_lab(read_limits(target.kube), user, trained, model, asked)
    return target.start(contract, {"data_path": "", "model_path": None})


def _plan_here(
    trained: TrainContract, model: Model | None, asked: Comparison
) -> Contract[Evaluate]:
    cards = inspect_computer().cards
    precision: Precision = "fp32" if not cards else "bf16" if cards[0].bf16 else "fp16"
    job = Evaluate(
        name=name_with(trained.run.name, "eval"),
        workers=len(cards) or 1,
        accelerator="gpu" if cards else "cpu",
        comparison=_in_precision(asked, model, precision),
    )
    return Contract(job, {})


def _plan_on_lab(
    limits: Limits, user: str, trained: TrainContract, model: Model | None, asked: Comparison
) -> Contract[Evaluate]:
    hardware, run = hardware_for(user, limits.lab), trained.run
    reserved = reserve(name := name_with(run.name, "eval"), Wish(), hardware)
    asked = _in_precision(asked, model, reserved.precision)
    shape, card = model and model.shape, reserved.room.card
    needed = evaluation_bytes(shape, run, asked.precision) if shape else 0
    if card and needed > card.memory_bytes:
        count = math.ceil(needed / card.memory_bytes)
        try:
            reserved = reserve(name, Wish(workers=count), hardware)
        except ZerolabError as error:
            raise ZerolabError(
                f"evaluating {run.name} needs {gib(needed)}, which is {count} of {card.name} on "
                f"one node, and the lab cannot give those ({error.message})",
                "take the model home with `zerolab export`",
            ) from None
    ram_bytes = GPU_HOST_BYTES if hardware.gpus else needed
    envelope = reserved.with_memory(ram_bytes, f"evaluating {run.name}")
    return Contract(Evaluate(**envelope, comparison=asked), {})


def read_scores(backend: Backend, ref: Ref) -> Scores:
    return Scores.model_validate_json(backend.files.tail(f"{ref.folder}/{SCORES_FILE}"))

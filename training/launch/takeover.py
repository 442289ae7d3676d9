"""Goes on from a checkpoint only with the model and the data that it was trained with."""

import hashlib
import json
import os
import shutil
from pathlib import Path

from zerolab.training.contract import checkpoint_files
from zerolab.training.contract.folder import (
    CHECKPOINT_FOLDER,
    CONTRACT_FOLDER,
    EVALUATION_FILE,
    INPUTS_FILE,
    METRICS_FILE,
)
from zerolab.training.contract.jobs import Train
from zerolab.training.contract.resume_rules import OR_AFRESH, check, only_exports, way_to_weights
from zerolab.training.contract.spec import Contract, TrainContract
from zerolab.training.errors import RunError
from zerolab.training.model import download
from zerolab.training.model.adapter_config import WEIGHTS_FILE

_SAMPLES, _SAMPLE_BYTES = 64, 2**16


def take_over(contract: TrainContract, source: Path, data_digest: str) -> None:
    """Refuses other inputs than the checkpoint's, and carries its metrics over."""
    submission = contract.submission
    folder = Path(submission.folder)
    inputs = {"data": data_digest, "model": _model_digest(source)}
    if submission.adapter_path:
        inputs["adapter"] = _digest([Path(submission.adapter_path, WEIGHTS_FILE)])
    candidates = checkpoint_files.candidates(submission)
    found = checkpoint_files.newest(candidates)
    for passed in candidates[candidates.index(found) + 1 :] if found else candidates:
        print(f"passing over a damaged checkpoint: {checkpoint_files.damage(passed)}", flush=True)
    if submission.resumes and not found:
        raise RunError(f"{submission.resumes} has no whole checkpoint; train without --resume")
    if found:
        origin = found.parents[1]
        _compare(contract, origin, inputs)
        if origin != folder:
            check(Contract.read(origin / CONTRACT_FOLDER).of_kind(Train), contract)
            for name in METRICS_FILE, EVALUATION_FILE:
                _copy_steps(origin / name, folder / name, checkpoint_files.step_of(found))
            if contract.run.keep_best:
                _link_best(candidates, folder)
    draft = folder / f".partial-{INPUTS_FILE}"
    draft.write_text(json.dumps({"format_version": 1, **inputs}))
    draft.replace(folder / INPUTS_FILE)


def _link_best(candidates: list[Path], folder: Path) -> None:
    """So that it is still there if the earlier submission is pruned, or this one is resumed."""
    best, own = checkpoint_files.best(candidates, folder), folder / CHECKPOINT_FOLDER
    if best and best.parent != own:
        shutil.copytree(best, draft := checkpoint_files.new_draft(own), copy_function=os.link)
        draft.rename(own / best.name)


def _compare(contract: TrainContract, origin: Path, inputs: dict[str, str]) -> None:
    run = contract.run
    recorded = json.loads((origin / INPUTS_FILE).read_bytes())
    if recorded["model"] != inputs["model"]:
        raise RunError(
            f"model: {run.model.name} is not what {origin.name} was trained with; put back the "
            f"model that it had, {OR_AFRESH}"
        )
    if recorded.get("adapter") != inputs.get("adapter"):
        raise RunError(
            f"lora.adapter is not what {origin.name} began with; put back what it had, {OR_AFRESH}"
        )
    if recorded["data"] != inputs["data"] and not only_exports(contract):
        message = (
            f"data: {run.inputs.data_names} is not what {origin.name} was trained with, or its "
            "token files are gone and it now gives other rows; put back the data and the keys "
            f"that it had, {OR_AFRESH}"
        )
        raise RunError(". ".join(filter(None, [message, way_to_weights(contract)])))


def _copy_steps(source: Path, target: Path, done: int) -> None:
    if not source.exists():
        return
    draft = target.with_name(f".partial-{target.name}")
    with source.open("rb") as lines, draft.open("wb") as stream:
        whole = (line for line in lines if line.endswith(b"\n"))
        stream.writelines(line for line in whole if json.loads(line)["step"] <= done)
    draft.replace(target)


def _model_digest(source: Path) -> str:
    names = download.needed_files(os.listdir(source)) if source.is_dir() else []
    weights = [source / name for name in names if name.endswith((".safetensors", ".bin"))]
    return _digest([source / "config.json" if source.is_dir() else source, *weights])


def _digest(files: list[Path]) -> str:
    """Hashes samples from all over each file, as reading all can take many minutes."""
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                stream.seek(offset)
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()

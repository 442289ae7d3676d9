"""Whether a run may go on from a checkpoint. Needs no torch, so it is asked before submitting."""

from pathlib import Path
from typing import Any

from zerolab.training.contract import checkpoint_files
from zerolab.training.contract.scratch import swaps
from zerolab.training.contract.spec import TrainContract
from zerolab.training.errors import RunError

OR_AFRESH = "or train without --resume"


def layout(contract: TrainContract) -> object:
    """If this is the same, so is the way in which the state is split."""
    zero = _zero(contract)
    if contract.run.optimizer == "adamw_8bit":  # which only DeepSpeed's own load can restore
        zero = {key: zero.get(key) for key in ("stage", "sub_group_size")}
    return contract.run.workers, zero, _precision(contract), contract.ds_config.get("data_types")


def refusals(old: TrainContract, new: TrainContract) -> list[str]:
    """Why `new` cannot go on from a checkpoint of `old`, each with the way out."""
    before, now = _fixed(old), _fixed(new)
    stages = {_zero(contract).get("stage", 0) for contract in (old, new)}
    if 0 in stages:  # which keeps whole tensors, and its optimizer's wrapper goes by precision
        for settings, contract in (before, old), (now, new):
            settings["zero.stage"] = _zero(contract).get("stage", 0)
            settings["precision"] = _precision(contract)
    if swaps(old) or swaps(new):  # swap files are only copied back
        for settings, contract in (before, old), (now, new):
            settings["workers"] = contract.run.workers
            settings["zero.offload"] = " and ".join(swaps(contract)) or "not nvme"
            settings["sub_group_size"] = _zero(contract).get("sub_group_size")
            settings["precision"] = _precision(contract)
    if old.run.optimizer == "adamw_8bit":  # whose blocks span the parameters of a partition
        for settings, contract in (before, old), (now, new):
            settings["workers"] = contract.run.workers
            settings["zero.stage"] = _zero(contract).get("stage", 0)
            settings["sub_group_size"] = _zero(contract).get("sub_group_size")
            settings["precision"] = _precision(contract)
    return [
        f"{key} was {_shown(before[key])} and is now {_shown(now[key])}"
        for key in before
        if before[key] != now[key]
    ]


def check(old: TrainContract, new: TrainContract, written_in: str = "the run") -> None:
    """`written_in` is the file or the section that has the keys of `new`."""
    if found := refusals(old, new):
        raise RunError(
            f"{old.submission.id} cannot be resumed: {'; '.join(found)}. "
            f"Change {written_in} back, {OR_AFRESH}"
        )


def _resumed_step(contract: TrainContract) -> int | None:
    """Of the checkpoint that it goes on from, if that is another submission's."""
    found = checkpoint_files.newest(checkpoint_files.candidates(contract.submission))
    is_own = found and found.is_relative_to(Path(contract.submission.folder))
    return checkpoint_files.step_of(found) if found and not is_own else None


def only_exports(contract: TrainContract) -> bool:
    """Whether the checkpoint has all of the run's steps, so that no data is needed."""
    return contract.run.steps is not None and contract.run.steps == _resumed_step(contract)


def way_to_weights(contract: TrainContract) -> str:
    """For a refusal of the data. Nothing unless another submission is resumed."""
    if (step := _resumed_step(contract)) is None:
        return ""
    return f"To get the checkpoint's weights out, use `zerolab export` with --step {step}"


def _zero(contract: TrainContract) -> dict[str, Any]:
    block: dict[str, Any] = contract.ds_config.get("zero_optimization", {})
    return block


def _precision(contract: TrainContract) -> str:
    enabled = (key for key in ("bf16", "fp16") if contract.ds_config.get(key, {}).get("enabled"))
    return next(enabled, "fp32")


def _fixed(contract: TrainContract) -> dict[str, object]:
    """What decides the rows of each step, or the tensors that a checkpoint has."""
    run, lora = contract.run, contract.run.lora
    optimizer = (contract.ds_config.get("optimizer") or {}).get("type") or "Adam"
    return {
        "method": run.method,
        "revision": run.model.revision,
        "global_batch": contract.ds_config.get("train_batch_size"),
        "sequence_length": run.sequence_length,
        "chat_template": run.chat_template,
        "special_tokens": run.special_tokens,
        "seed": run.seed,
        "eval_fraction": run.eval_fraction,
        "lora.rank": lora and lora.rank,
        "lora.alpha": lora and lora.effective_alpha,
        "lora.target_modules": sorted(lora.target_modules if lora else ()),
        "lora.dora": lora and lora.dora,
        "lora.rslora": lora and lora.rslora,
        "quantization": run.quantization,
        "optimizer": run.optimizer,
        "the optimizer": optimizer.lower().removesuffix("w"),
    }


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "not set" if value in (None, []) else str(value)

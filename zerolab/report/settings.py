"""What a submission's contract asked for, in the words of the lab file."""

import shlex
from typing import Any

from zerolab.training.contract.spec import Contract


def settings(contract: Contract) -> dict[str, str]:
    """Only what a contract of any release says, or what differs from the default."""
    run, config = contract.run, contract.ds_config
    zero = config.get("zero_optimization", {})
    micro_batch = config.get("train_micro_batch_size_per_gpu")
    accumulation = config.get("gradient_accumulation_steps")
    optimizer = config.get("optimizer", {})
    schedule = config.get("scheduler", {}).get("type")
    if not schedule and (run.warmup_steps or run.decay != "constant"):
        schedule = f"{run.warmup_steps} warm-up steps, then {run.decay}"
    revision = f" at {run.model.revision[:12]}" if run.model.revision else ""
    held_out = run.eval_data or (run.eval_fraction and f"{run.eval_fraction * 100:g}% of the data")
    rows = {
        "Model": run.model.name + revision,
        "Data": run.data,
        "Held out": held_out,
        "Workers": f"{run.workers}, on {_place(contract)}",
        "ZeRO": f"stage {zero.get('stage', 0)}{_offload(zero)}",
        "Precision": next(
            (p for p in ("bf16", "fp16") if config.get(p, {}).get("enabled")), "fp32"
        ),
        "Global batch": f"{config.get('train_batch_size')} = {run.workers} workers x "
        f"{micro_batch} micro-batch x {accumulation} accumulation",
        "Sequence length": run.sequence_length,
        "Length": f"{run.steps:,} steps" if run.steps else f"{run.epochs} epoch(s)",
        "Optimizer": optimizer.get("type", "AdamW"),
        "Learning rate": optimizer.get("params", {}).get("lr", run.learning_rate),
        "Schedule": schedule,
        "LoRA": run.lora and f"rank {run.lora.rank}, alpha {run.lora.alpha:g}",
        "Gradient checkpointing": "on" if run.gradient_checkpointing else "off",
        "Packing": "packing" in run.model_fields_set and ("on" if run.packing else "off"),
        "Seed": str(run.seed),
        "Resumes": run.submission and run.submission.resumes,
    }
    if run.serving:
        rows = {"Serves": run.serving.adapter_path or run.serving.model_path}
    elif run.script:
        given = {name: rows[name] for name in ("Model", "Data", "Workers")}
        rows = {"Script": run.script.path, "Arguments": shlex.join(run.script.args), **given}
    return {name: str(value) for name, value in rows.items() if value}


def _place(contract: Contract) -> str:
    if not (pods := contract.run.pods):
        return "one computer"
    count = sum(group.pods for group in pods.groups)
    return f"{contract.run.accelerator.upper()}s in {count} pod{'s' * (count > 1)}"


def _offload(zero: dict[str, Any]) -> str:
    blocks = {"offload_optimizer": "optimizer", "offload_param": "parameters"}
    places = {"cpu": "in RAM", "nvme": "on NVMe"}
    devices = {what: (zero.get(key) or {}).get("device") for key, what in blocks.items()}
    return "".join(f", {what} {places[on]}" for what, on in devices.items() if on in places)

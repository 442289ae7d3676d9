"""What a submission's contract asked for, in the words of the lab file."""

from typing import Any

from zerolab.training.contract.jobs import Train
from zerolab.training.contract.spec import Contract, TrainContract


def settings(contract: Contract) -> dict[str, str]:
    job, model = contract.run, contract.run.inputs.model
    rows: dict[str, object] = {
        "Model": model.name + (f" at {model.revision[:12]}" if model.revision else ""),
        "Data": job.inputs.data_names,
        "Sweep": job.sweep,
        "Workers": f"{job.workers}, on {_place(contract)}",
        **{key.capitalize(): text for key, text in job.headline.items()},
        **(_of_training(contract.of_kind(Train)) if job.has_steps else {}),
    }
    return {name: str(value) for name, value in rows.items() if value}


def _of_training(contract: TrainContract) -> dict[str, object]:
    run, config = contract.run, contract.ds_config
    zero = config.get("zero_optimization", {})
    micro_batch = config.get("train_micro_batch_size_per_gpu")
    accumulation = config.get("gradient_accumulation_steps")
    optimizer = config.get("optimizer", {})
    schedule = config.get("scheduler", {}).get("type")
    if not schedule and (run.warmup_steps or run.warmup_ratio or run.decay != "constant"):
        share = run.warmup_ratio and f"{run.warmup_ratio * 100:g}% warm-up"
        schedule = f"{share or f'{run.warmup_steps} warm-up steps'}, then {run.decay}"
    beta = f", beta {run.beta:g}" * (run.method != "sft")
    held_out = run.eval_data or (run.eval_fraction and f"{run.eval_fraction * 100:g}% of the data")
    return {
        "Method": run.method + beta,
        "Held out": held_out,
        "Keeps the best": run.keep_best and "yes",
        "Early stopping": run.early_stopping,
        "ZeRO": f"stage {zero.get('stage', 0)}{_offload(zero)}",
        "Precision": next(
            (p for p in ("bf16", "fp16") if config.get(p, {}).get("enabled")), "fp32"
        ),
        "Global batch": f"{config.get('train_batch_size')} = {run.workers} workers x "
        f"{micro_batch} micro-batch x {accumulation} accumulation",
        "Sequence length": run.sequence_length,
        "Long rows": run.long_rows,
        "Chat template": run.chat_template,
        "Optimizer": optimizer.get("type", "AdamW") + ", 8-bit" * (run.optimizer == "adamw_8bit"),
        "Learning rate": optimizer.get("params", {}).get("lr", run.learning_rate),
        "Schedule": schedule,
        "Weight decay": optimizer.get("params", {}).get("weight_decay", run.weight_decay),
        "Gradient clipping": config.get("gradient_clipping"),
        "LoRA": run.lora and run.lora.summary,
        "LoRA's layers": run.lora and ", ".join(run.lora.target_modules),
        "LoRA's dropout": run.lora and run.lora.dropout,
        "Earlier adapter": run.inputs.adapter,
        "Quantization": run.quantization,
        "Gradient checkpointing": f"the first {run.checkpointed_layers} layers"
        if run.checkpointed_layers
        else "on"
        if run.gradient_checkpointing
        else "off",
        "Packing": "on" if run.packing else "off",
        "Seed": str(run.seed),
        "Resumes": run.submission and run.submission.resumes,
    }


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

"""DeepSpeed configs: complete, in whole numbers, and with no "auto"."""

from dataclasses import dataclass
from typing import Any

from zerolab.lab.schema import Offload, Precision, Run

# For a model whose config.json cannot be seen from here.
_USUAL_HIDDEN_SIZE = 4096
# DeepSpeed's own 5e8 is up to 2 GB a bucket, and it keeps several.
_BUCKET_ELEMENTS = 50_000_000


@dataclass(frozen=True)
class Zero:
    stage: int
    offload: Offload = "none"


PRESETS = {
    "zero_stage1": Zero(1),
    "zero_stage1_offload": Zero(1, "optimizer"),
    "zero_stage2": Zero(2),
    "zero_stage2_offload": Zero(2, "optimizer"),
    "zero_stage3": Zero(3),
    "zero_stage3_offload": Zero(3, "optimizer"),
    "zero_stage3_offload_all": Zero(3, "all"),
}


def preset_config(zero: Zero, precision: Precision) -> dict[str, Any]:
    """Valid for any model and any number of workers."""
    return ds_config(zero, precision, Run(model="any", data="any"))


def ds_config(
    zero: Zero, precision: Precision, run: Run, hidden_size: int | None = None
) -> dict[str, Any]:
    """With the smallest batch. A run's plan replaces the batch's keys."""
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        # Always written, like pin_memory, since DeepSpeed has changed both defaults.
        "gradient_clipping": run.gradient_clipping,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16"},
        "optimizer": {
            "type": "AdamW",
            "params": {
                "lr": run.learning_rate,
                "betas": [0.9, 0.999],
                "eps": 1e-8,
                "weight_decay": run.weight_decay,
                "torch_adam": True,  # DeepSpeed's own Adams are compiled on first use
                "fused": True,
            },
        },
        "zero_optimization": _zero_block(zero, hidden_size or _USUAL_HIDDEN_SIZE),
    }
    if zero.offload != "none":
        config["zero_force_ds_cpu_optimizer"] = False
    return config


def _zero_block(zero: Zero, hidden_size: int) -> dict[str, Any]:
    block: dict[str, Any] = {"stage": zero.stage}
    if zero.stage in (1, 2):
        block |= {"reduce_bucket_size": _BUCKET_ELEMENTS, "allgather_bucket_size": _BUCKET_ELEMENTS}
    if zero.stage == 3:
        block |= {
            "reduce_bucket_size": hidden_size**2,
            "stage3_prefetch_bucket_size": hidden_size**2 * 9 // 10,
            "stage3_param_persistence_threshold": 10 * hidden_size,
            "stage3_gather_16bit_weights_on_model_save": True,
        }
    if zero.offload != "none":
        block["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
    if zero.offload == "all":
        block["offload_param"] = {"device": "cpu", "pin_memory": False}
    return block

"""DeepSpeed configs: complete, in whole numbers, and with no "auto"."""

from dataclasses import dataclass
from typing import Any

from zerolab.lab.run_schema import Offload, Precision, Run
from zerolab.models.model import Model
from zerolab.plan.memory import Setting, nvme_buffers
from zerolab.plan.run.batch import Batch
from zerolab.plan.run.tuning import tuned
from zerolab.training.contract.spec import SCRATCH_PATH

# For a model whose config.json cannot be seen from here.
_USUAL_HIDDEN_SIZE = 4096
# DeepSpeed's own 5e8 is up to 2 GB a bucket, and it keeps several.
_BUCKET_ELEMENTS = 50_000_000
_LEAN_BUCKET_ELEMENTS = 5_000_000
# DeepSpeed's own are 1e9 each: 2 GB of weights kept gathered, and 4 GB of gradients in a step.
_LEAN_STAGE_3 = {
    "stage3_max_reuse_distance": 0,
    "stage3_max_live_parameters": 100_000_000,
    "sub_group_size": 100_000_000,
}


@dataclass(frozen=True)
class Zero:
    stage: int
    offload: Offload = "none"
    bucket_size: int | None = None
    lean: bool = False
    """With small buffers: a little slower, for a run that would not fit otherwise."""
    overlaps: bool = False
    """Stages 1 and 2 reduce gradients during the backward pass, as stage 3 always does."""
    pinned: bool = False
    hpz_ranks: int = 1
    """Stage 3 keeps a second partition among so many, so that going backward stays in a pod."""


PRESETS = {
    "zero_stage1": Zero(1),
    "zero_stage1_offload": Zero(1, "optimizer"),
    "zero_stage2": Zero(2),
    "zero_stage2_offload": Zero(2, "optimizer"),
    "zero_stage3": Zero(3),
    "zero_stage3_offload": Zero(3, "optimizer"),
    "zero_stage3_offload_all": Zero(3, "all"),
}


def preset_named(written: str) -> Zero | None:
    return PRESETS.get(written.removesuffix(".json"))


def run_config(zero: Zero, run: Run, batch: Batch, model: Model) -> dict[str, Any]:
    assert run.precision
    config = {
        "train_batch_size": batch.global_batch,
        **ds_config(zero, run.precision, run, model.hidden_size),
        "train_micro_batch_size_per_gpu": batch.micro_batch,
        "gradient_accumulation_steps": batch.accumulation,
    }
    if zero.offload == "nvme" and model.shape:
        rank = run.lora.rank if run.lora else None
        setting = Setting.from_ds_config(
            config, ranks=batch.workers, sequence_length=1, lora_rank=rank
        )
        buffers, block = (
            nvme_buffers(model.shape, tuned(setting, run, model)),
            config["zero_optimization"],
        )
        block["offload_optimizer"]["buffer_count"] = buffers.optimizer_buffer_count
        block["offload_param"]["buffer_size"] = buffers.buffer_size
        block["offload_param"]["buffer_count"] = buffers.buffer_count
    return config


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
        size = zero.bucket_size or (_LEAN_BUCKET_ELEMENTS if zero.lean else _BUCKET_ELEMENTS)
        block |= {"reduce_bucket_size": size, "allgather_bucket_size": size}
        block |= {"overlap_comm": True} if zero.overlaps else {}
    if zero.stage == 3:
        size = zero.bucket_size or hidden_size**2
        block |= {
            "reduce_bucket_size": size,
            "stage3_prefetch_bucket_size": size * 9 // 10,
            "stage3_param_persistence_threshold": 10 * hidden_size,
            "stage3_gather_16bit_weights_on_model_save": True,
            # On NVMe, each tensor that stays gathered also holds a pinned buffer.
            **(_LEAN_STAGE_3 if zero.lean or zero.offload == "nvme" else {}),
            **({"zero_hpz_partition_size": zero.hpz_ranks} if zero.hpz_ranks > 1 else {}),
        }
    place = {"device": "cpu", "pin_memory": zero.pinned}
    if zero.offload == "nvme":
        place |= {"device": "nvme", "nvme_path": SCRATCH_PATH}
    if zero.offload != "none":
        block["offload_optimizer"] = dict(place)
    if zero.offload in ("all", "nvme"):
        block["offload_param"] = dict(place)
    return block

"""Everything about a run, but the model, that moves its memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from zerolab.lab.run_schema import Offload, Precision
from zerolab.training.contract.settings import ROWS_PER_EXAMPLE, MethodName, Quantization

Accelerator = Literal["gpu", "cpu"]
Place = Literal["none", "cpu", "nvme"]
"""Where something is offloaded to, in DeepSpeed's words."""
Optimizer = Literal["torch_fused", "deepspeed"]

_PLACES: dict[Offload, tuple[Place, Place]] = {
    "none": ("none", "none"),
    "optimizer": ("cpu", "none"),
    "all": ("cpu", "cpu"),
    "nvme": ("nvme", "nvme"),
}


@dataclass(frozen=True, kw_only=True)
class Setting:
    """DeepSpeed's keys have DeepSpeed's defaults, and their sizes count elements, as there."""

    ranks: int
    stage: int
    micro_batch: int
    sequence_length: int
    offload: Offload = "none"
    precision: Precision = "bf16"
    accumulation: int = 1
    checkpointing: bool = False
    checkpointed_layers: int | None = None
    """With `checkpointing`, how many. None means all."""
    lora_rank: int | None = None
    lora_dropout: bool = False
    dora: bool = False
    quantization: Quantization | None = None
    nested_scales: bool = True
    """Whether the scales of 4-bit weights are quantised too."""
    spared_parameters: int = 0
    """Those of linear layers that a model published in 4 bits has left wide."""
    method: MethodName = "sft"
    eight_bit_adam: bool = False
    fused_loss: bool = False
    """Liger's cross-entropy, with which the logits never exist whole."""
    fused_layers: bool = False
    """Liger's kernels for the norms and the MLP."""
    own_loop: bool = False
    """zerolab's, with what holds when all of its GPU paths fall back."""
    merges: bool = True
    """Whether a LoRA run exports the whole model too."""
    kept_checkpoints: int = 2
    token_rows: int = 0
    """Of new tokens, in the embedding and the head. They are trained also under LoRA."""
    accelerator: Accelerator = "gpu"
    card_bytes: int | None = None
    """The card, if known. DeepSpeed starts stages 1 and 2 in another way on one that is tight."""
    capability: int = 80
    """The card's compute capability, times ten."""

    optimizer: Optimizer = "torch_fused"
    """`deepspeed` is FusedAdam or DeepSpeedCPUAdam. The two kinds differ only at stage 0."""
    fp32_gradients: bool = False
    overlap_comm: bool | None = None
    """None: only at stage 3."""
    reduce_bucket_size: int = 500_000_000
    prefetch_bucket_size: int = 50_000_000
    param_persistence_threshold: int = 100_000
    max_live_parameters: int = 1_000_000_000
    max_reuse_distance: int = 1_000_000_000
    sub_group_size: int = 1_000_000_000
    hpz_ranks: int = 1
    """Among how many ranks ZeRO++ keeps a second partition of the weights. 1 means none."""
    pin_memory: bool = True
    """Of `offload_optimizer`."""
    pin_parameters: bool = True
    """`pin_memory` of `offload_param`."""
    offload_ratio: float = 1.0
    places: tuple[Place, Place] | None = None
    """Of the optimizer and the parameters, for a mixture that `offload` has no word for."""
    nvme_buffer_size: int = 100_000_000
    nvme_buffer_count: int = 5
    nvme_max_in_cpu: int = 1_000_000_000
    nvme_optimizer_buffer_count: int = 4

    @property
    def width_bytes(self) -> int:
        """Of a weight or an activation."""
        return 4 if self.precision == "fp32" else 2

    @property
    def tokens(self) -> int:
        """In one forward pass of one rank."""
        return self.micro_batch * self.example_tokens

    @property
    def example_tokens(self) -> int:
        return ROWS_PER_EXAMPLE[self.method] * self.sequence_length

    @property
    def has_flash(self) -> bool:
        return self.capability >= 80 and self.width_bytes == 2

    @property
    def overlaps(self) -> bool:
        return self.stage == 3 if self.overlap_comm is None else self.overlap_comm

    @property
    def optimizer_place(self) -> Place:
        place = (self.places or _PLACES[self.offload])[0]
        if place == "none" or self.stage == 3:
            return place
        return "cpu" if self.stage else "none"  # stages 1 and 2 take NVMe to mean the CPU

    @property
    def parameter_place(self) -> Place:
        return (self.places or _PLACES[self.offload])[1] if self.stage == 3 else "none"

    @classmethod
    def from_ds_config(
        cls,
        ds_config: Mapping[str, Any],
        *,
        ranks: int,
        sequence_length: int,
        checkpointing: bool = False,
        lora_rank: int | None = None,
        fused_loss: bool = False,
        accelerator: Accelerator = "gpu",
        card_bytes: int | None = None,
    ) -> "Setting":
        """zerolab's training loop under a config that is valid and has no "auto" left."""
        zero = ds_config.get("zero_optimization") or {}
        optimizer, parameters = (zero.get(f"offload_{key}") or {} for key in ("optimizer", "param"))
        places: tuple[Any, Any] = (
            optimizer.get("device") or "none",
            parameters.get("device") or "none",
        )
        offload = _offload(places)
        micro_batch, accumulation = _batch(ds_config, ranks)
        sizes = {
            "reduce_bucket_size": zero.get("reduce_bucket_size"),
            "sub_group_size": zero.get("sub_group_size"),
            "hpz_ranks": zero.get("zero_hpz_partition_size") or None,
            **{key: zero.get(f"stage3_{key}", zero.get(key)) for key in _STAGE_3_KEYS},
            **{f"nvme_{key}": parameters.get(key) for key in _NVME_KEYS},
            "nvme_optimizer_buffer_count": optimizer.get("buffer_count"),
        }
        given: dict[str, Any] = {key: int(size) for key, size in sizes.items() if size is not None}
        return cls(
            ranks=ranks,
            stage=int(zero.get("stage", 0)),
            micro_batch=micro_batch,
            sequence_length=sequence_length,
            offload=offload,
            precision=_precision(ds_config),
            accumulation=accumulation,
            checkpointing=checkpointing,
            lora_rank=lora_rank,
            fused_loss=fused_loss,
            own_loop=True,
            accelerator=accelerator,
            card_bytes=card_bytes,
            fp32_gradients=(ds_config.get("data_types") or {}).get("grad_accum_dtype") == "fp32",
            overlap_comm=zero.get("overlap_comm"),
            pin_memory=optimizer.get("pin_memory", True),
            pin_parameters=parameters.get("pin_memory", True),
            offload_ratio=float(optimizer.get("ratio", 1)),
            places=None if places == _PLACES[offload] else places,
            **given,
        )


_STAGE_3_KEYS = (
    "prefetch_bucket_size",
    "param_persistence_threshold",
    "max_live_parameters",
    "max_reuse_distance",
)
_NVME_KEYS = ("buffer_size", "buffer_count", "max_in_cpu")


def _offload(places: tuple[Place, Place]) -> Offload:
    if "nvme" in places:
        return "nvme"
    return "all" if places[1] == "cpu" else "optimizer" if places[0] == "cpu" else "none"


def _precision(ds_config: Mapping[str, Any]) -> Precision:
    def is_on(key: str) -> bool:
        return bool((ds_config.get(key) or {}).get("enabled"))

    return "fp16" if is_on("fp16") else "bf16" if is_on("bf16") or is_on("bfloat16") else "fp32"


def _batch(ds_config: Mapping[str, Any], ranks: int) -> tuple[int, int]:
    """The micro-batch and the accumulation. DeepSpeed derives either from the total."""
    per_rank = int(ds_config.get("train_batch_size") or 0) // ranks
    micro_batch = int(ds_config.get("train_micro_batch_size_per_gpu") or 0)
    accumulation = int(ds_config.get("gradient_accumulation_steps") or 0)
    micro_batch = micro_batch or max(1, per_rank // (accumulation or 1))
    return micro_batch, accumulation or max(1, per_rank // micro_batch)

"""How long a step takes, well enough to rank settings."""

from dataclasses import dataclass

from zerolab.models.shapes import Shape
from zerolab.plan.memory import Setting
from zerolab.plan.memory.states import stored
from zerolab.plan.run.batch import Batch

DEFAULT_LINK_GBPS = 10
BRIDGE_GBPS = 20
"""Between the VMs of one host."""
NVSWITCH_BYTES_PER_S = 200e9
CORE_FLOPS = 50e9

_BEST_UTILISATION = 0.5
# A micro-batch of this many tokens reaches half of that.
_HALF_SPEED_TOKENS = 256
# Tensor cores do not take fp32.
_FP32_SLOWER = 4
_COLLECTIVE_S = 1e-4
# The part of a pass behind which overlap_comm can hide a reduction: most of the backward one.
_HIDING_SHARE = 0.5
# Its hooks stop at every module, going forward and backward.
_STAGE_3_SLOWER = 1.15
# A copy from or to memory that is not pinned goes through a buffer, and blocks.
_UNPINNED_SLOWER = 2
# With the casts and the clipping around it, on a worker's few threads.
_CPU_ADAM_PARAMETERS_PER_S = 2.5e8
_NVME_BYTES_PER_S = 2e9
# fp32 weights and two moments, read and written.
_SWAPPED_BYTES = 24


@dataclass(frozen=True)
class Rates:
    """Those of the slowest worker."""

    flops: float
    pcie_bytes_per_s: float
    link_bytes_per_s: float
    """Of the slowest link in the ring of workers."""
    ranks_per_disk: int


@dataclass(frozen=True)
class StepTime:
    compute_s: float
    exchange_s: float
    """Gradients and weights on their way between workers, as far as computing waits for them."""
    offload_s: float

    @property
    def total_s(self) -> float:
        return self.compute_s + self.exchange_s + self.offload_s


def step_time(shape: Shape, setting: Setting, batch: Batch, rates: Rates) -> StepTime:
    passes, ranks = batch.accumulation, batch.workers
    tokens = batch.micro_batch * setting.example_tokens
    recomputed = (
        setting.checkpointing * (setting.checkpointed_layers or shape.layers) / shape.layers
    )
    # For each weight and token: forward, its input's gradient, its own, and forward again.
    estimates_kl = setting.method == "kto"
    flops = 2 * (2 + (not setting.lora_rank) + recomputed + estimates_kl) * shape.active_parameters
    speed = rates.flops * _BEST_UTILISATION * tokens / (tokens + _HALF_SPEED_TOKENS)
    if setting.precision == "fp32" and setting.accelerator == "gpu":
        speed /= _FP32_SLOWER
    pass_s = tokens * flops / speed

    width, whole = setting.width_bytes, stored(shape, setting).language_parameters
    trained = shape.lora_parameters(setting.lora_rank) if setting.lora_rank else whole
    ring_s = width * (ranks - 1) / ranks / rates.link_bytes_per_s
    # From stage 2 on, gradients are reduced after every micro-batch, and not once a step.
    reductions = passes if setting.stage >= 2 else 1
    collectives = reductions * trained / setting.reduce_bucket_size
    if setting.stage == 3:
        # The end of the forward pass stays gathered for the way back.
        again = max(0, whole - setting.max_reuse_distance // 2)
        again_s = width / rates.pcie_bytes_per_s if setting.hpz_ranks > 1 else ring_s
        gathered = passes * (whole + again)
        reduced = trained * (2 if setting.accelerator == "cpu" else 1)  # gloo only all-reduces
        exchange_s = passes * ((reduced + whole) * ring_s + again * again_s)
        pass_s *= _STAGE_3_SLOWER
        collectives += 2 * passes * len(shape.tensors)
    else:
        # DeepSpeed all-reduces, which sends twice as much as the reduce-scatter of the paper.
        reduction_s, gathered = 2 * trained * ring_s, trained
        hidden_s = min(reduction_s, _HIDING_SHARE * pass_s) * setting.overlaps
        exchange_s = reductions * (reduction_s - hidden_s) + gathered * ring_s

    offload_s = 0.0
    if setting.offload != "none":
        fetched = trained if setting.offload == "optimizer" else gathered
        offload_s = (passes * trained + fetched) * width / ranks / rates.pcie_bytes_per_s
        offload_s *= 1 if setting.pin_memory else _UNPINNED_SLOWER
        offload_s += trained / ranks / _CPU_ADAM_PARAMETERS_PER_S
    if setting.offload == "nvme":
        swapped_bytes = (trained * _SWAPPED_BYTES + gathered * width) / ranks
        offload_s += swapped_bytes * rates.ranks_per_disk / _NVME_BYTES_PER_S
    return StepTime(passes * pass_s, exchange_s + collectives * _COLLECTIVE_S, offload_s)

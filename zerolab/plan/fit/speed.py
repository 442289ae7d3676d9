"""How long a step takes, well enough to rank settings. Its parts are taken not to overlap."""

from dataclasses import dataclass

from zerolab.models.shapes import Shape
from zerolab.plan.memory import Setting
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
    """Gradients and weights on their way between workers."""
    offload_s: float

    @property
    def total_s(self) -> float:
        return self.compute_s + self.exchange_s + self.offload_s


def step_time(shape: Shape, setting: Setting, batch: Batch, rates: Rates) -> StepTime:
    passes, ranks = batch.accumulation, batch.workers
    tokens = batch.micro_batch * setting.sequence_length
    # For each weight and token: forward, its input's gradient, its own, and forward again.
    flops = 2 * (2 + (not setting.lora_rank) + setting.checkpointing) * shape.active_parameters
    speed = rates.flops * _BEST_UTILISATION * tokens / (tokens + _HALF_SPEED_TOKENS)
    if setting.precision == "fp32" and setting.accelerator == "gpu":
        speed /= _FP32_SLOWER

    width = 4 if setting.precision == "fp32" else 2
    trained = shape.lora_parameters(setting.lora_rank) if setting.lora_rank else shape.parameters
    # From stage 2 on, gradients are reduced after every micro-batch, and not once a step.
    reduced = trained * (passes if setting.stage >= 2 else 1)
    gathered = 2 * passes * shape.parameters if setting.stage == 3 else trained
    collectives = reduced / setting.reduce_bucket_size
    collectives += 2 * passes * shape.layers if setting.stage == 3 else 0
    sent_bytes = (reduced + gathered) * width * (ranks - 1) / ranks

    offload_s = 0.0
    if setting.offload != "none":
        fetched = trained if setting.offload == "optimizer" else gathered
        offload_s = (passes * trained + fetched) * width / ranks / rates.pcie_bytes_per_s
        offload_s += trained / ranks / _CPU_ADAM_PARAMETERS_PER_S
    if setting.offload == "nvme":
        swapped_bytes = (trained * _SWAPPED_BYTES + gathered * width) / ranks
        offload_s += swapped_bytes * rates.ranks_per_disk / _NVME_BYTES_PER_S
    return StepTime(
        passes * tokens * flops / speed,
        sent_bytes / rates.link_bytes_per_s + collectives * _COLLECTIVE_S,
        offload_s,
    )

"""The buffers and the scratch space that offloading to NVMe needs."""

import functools
from dataclasses import dataclass

from zerolab.lab.units import MIB
from zerolab.models.shapes import Shape
from zerolab.plan.memory.setting import Setting
from zerolab.plan.memory.states import (
    FP32_BYTES,
    MOMENTS_BYTES,
    Counts,
    gathered_parameters,
    share,
    stored,
)

# A smaller shard stays in RAM.
_SMALLEST_SWAPPED_BYTES = MIB
# Reads are padded to 1024 bytes for each of aio's threads. This is a multiple for up to 128.
_ALIGNMENT = 2**16


@dataclass(frozen=True)
class NvmeBuffers:
    """The least with which DeepSpeed runs."""

    buffer_size: int
    """Of `offload_param`, in elements: a rank's part of the largest tensor."""
    buffer_count: int
    """Of `offload_param`: each tensor holds a buffer for as long as it is gathered."""
    optimizer_buffer_count: int = 4
    """Of `offload_optimizer`: a sub-group's weights, gradients and two moments."""


def nvme_buffers(shape: Shape, setting: Setting) -> NvmeBuffers:
    """Fewer are needed with a smaller `max_reuse_distance` and `max_live_parameters`."""
    shape = stored(shape, setting)
    largest = share(shape.largest_tensor, setting.ranks)
    least = _SMALLEST_SWAPPED_BYTES // setting.width_bytes * setting.ranks
    held = shape.parameters if setting.lora_rank else gathered_parameters(shape, setting)
    held = max(held, shape.layer_parameters)  # so that reading can run ahead of the computation
    return NvmeBuffers(
        buffer_size=share(largest, _ALIGNMENT) * _ALIGNMENT,
        buffer_count=max(Setting.nvme_buffer_count, _most_tensors(shape.tensors, least, held)),
    )


@functools.lru_cache(256)
def _most_tensors(tensors: tuple[int, ...], least: int, span: int) -> int:
    """How many swapped tensors can overlap any `span` parameters that lie in a row."""
    swapped = [tensor for tensor in tensors if tensor >= least]
    most = first = inside = 0
    for last, tensor in enumerate(swapped):
        inside += tensor
        while inside > span:
            inside -= swapped[first]
            first += 1
        most = max(most, last - first + 1)
    return min(len(swapped), most + 2)  # one more may reach in at either end


def scratch_bytes(setting: Setting, counts: Counts) -> int:
    """Of one rank."""
    optimizer = (2 * FP32_BYTES + MOMENTS_BYTES) * counts.shard  # with its gradients
    weights = setting.width_bytes * share(counts.total, setting.ranks)
    return optimizer * (setting.optimizer_place == "nvme") + weights * (
        setting.parameter_place == "nvme"
    )

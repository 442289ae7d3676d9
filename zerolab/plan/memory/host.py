"""What a rank holds in the host's RAM: while it trains, and at the moments when it holds more."""

import functools

from zerolab.lab.units import MIB
from zerolab.models.shapes import Shape
from zerolab.plan.memory.setting import Setting
from zerolab.plan.memory.states import (
    FP32_BYTES,
    MOMENTS_BYTES,
    Counts,
    ModelStates,
    Terms,
    moments_bytes,
    share,
    stored,
)

# Measured: Python, torch and CUDA's libraries, before and after the first kernels are loaded.
_STARTED_BYTES = 1100 * MIB
_RUNNING_BYTES = 1780 * MIB
# The same without CUDA: about 750 MiB, and room for the tokenizer and Ray's client.
_CPU_PROCESS_BYTES = 900 * MIB
# For each weight: on a CPU, bitsandbytes quantises by way of three copies in fp32.
_QUANTIZING_BYTES = 13
_EXPORT_FILE_BYTES = 512 * MIB


def process_bytes(setting: Setting, started_only: bool = False) -> int:
    if setting.accelerator == "cpu":
        return _CPU_PROCESS_BYTES
    return _STARTED_BYTES if started_only else _RUNNING_BYTES


def offloaded(shape: Shape, setting: Setting, counts: Counts) -> Terms:
    """What offloading keeps on the host for the whole run."""
    buffers = _Buffers(setting)
    if setting.optimizer_place != "none":
        (_optimizer_of_stage_3 if setting.stage == 3 else _optimizer)(buffers, setting, counts)
    if setting.parameter_place != "none":
        _parameters(buffers, stored(shape, setting), setting, counts)
    return buffers.terms


class _Buffers:
    def __init__(self, setting: Setting) -> None:
        self.terms: Terms = {}
        self.can_pin = setting.accelerator == "gpu"

    def add(self, name: str, size_bytes: int, pinned: bool = False, times: int = 1) -> None:
        self.terms[name] = self.terms.get(name, 0) + size_bytes * times
        if pinned and self.can_pin:
            self.add("pinned rounding", _pinned_bytes(size_bytes) - size_bytes, times=times)


def _pinned_bytes(size_bytes: int) -> int:
    """PyTorch rounds each pinned block up to a power of two, and never gives one back."""
    return 1 << (size_bytes - 1).bit_length() if size_bytes else 0


def _optimizer(buffers: _Buffers, setting: Setting, counts: Counts) -> None:
    width, pinned, shard = setting.width_bytes, setting.pin_memory, counts.shard
    buffers.add("optimizer", FP32_BYTES * shard, pinned)
    buffers.add("optimizer", MOMENTS_BYTES * shard)
    buffers.add("gradients", FP32_BYTES * shard, pinned)
    if setting.accumulation > 1:
        buffers.add("gradients", width * shard, pinned)
    # The new weights on their way to the card, and one tensor's gradient on its way from it.
    buffers.add("buffers", width * shard, pinned)
    buffers.add("buffers", width * counts.largest_trained, pinned)


def _optimizer_of_stage_3(buffers: _Buffers, setting: Setting, counts: Counts) -> None:
    pinned = setting.pin_memory
    # Gradients are summed in RAM, even when the optimizer is on NVMe.
    width = FP32_BYTES if setting.fp32_gradients else setting.width_bytes
    buffers.add("gradients", width * counts.shard, pinned)
    if setting.optimizer_place == "nvme":
        group = max(counts.sub_groups)
        buffers.add("NVMe buffers", FP32_BYTES * group * setting.nvme_optimizer_buffer_count)
        # A sub-group's gradients, and its moments before they are first written out.
        buffers.add("step", (FP32_BYTES + MOMENTS_BYTES) * group)
        return
    buffers.add("optimizer", MOMENTS_BYTES * counts.shard)
    for group, times in _tally(counts.sub_groups):
        buffers.add("optimizer", FP32_BYTES * group, pinned, times)
        buffers.add("gradients", FP32_BYTES * group, pinned, times)


def _parameters(buffers: _Buffers, shape: Shape, setting: Setting, counts: Counts) -> None:
    width, ranks = setting.width_bytes, setting.ranks
    # The trained weights move into one buffer, which is pinned whatever pin_memory says.
    if setting.parameter_place == "nvme":
        buffers.add("weights", width * min(counts.shard, setting.nvme_max_in_cpu), pinned=True)
        swapped = setting.nvme_buffer_count * setting.nvme_buffer_size
        if counts.shard > setting.nvme_max_in_cpu:
            swapped += ranks * max(counts.sub_groups)  # sized by whole tensors, not by shards
        buffers.add("NVMe buffers", width * swapped)
        return
    buffers.add("weights", width * counts.shard, pinned=True)
    # Before that, each tensor's shard has a block of its own, which frozen weights keep.
    if setting.lora_rank or (setting.pin_parameters and buffers.can_pin):
        name = "weights" if setting.lora_rank else "buffers"
        head = ((shape.embedding_parameters, 1),) * shape.tied  # made before it is tied
        for tensor, times in (*_tally(shape.tensors), *head, (shape.tower_parameters, 1)):
            buffers.add(name, width * share(tensor, ranks), setting.pin_parameters, times)


@functools.lru_cache(256)
def _tally(sizes: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    return tuple((size, sizes.count(size)) for size in set(sizes))


def starting_bytes(setting: Setting, counts: Counts, flattens_on_host: bool) -> int:
    """What `deepspeed.initialize` passes through the host."""
    if flattens_on_host:
        return 2 * setting.width_bytes * counts.trained  # the tensors, and their flat copy
    if setting.stage == 3 and setting.parameter_place == "none":
        return setting.width_bytes * counts.shard  # shards are packed together by way of the host
    return 0


def loading_bytes(shape: Shape, setting: Setting) -> int:
    """Weights are read one tensor at a time: as stored, at worst in fp32, and converted."""
    read = (FP32_BYTES + setting.width_bytes) * shape.largest_tensor
    if not (setting.quantization and setting.accelerator == "cpu"):
        return read
    return max(read, (setting.width_bytes + _QUANTIZING_BYTES) * shape.largest_linear_tensor)


def saving_bytes(setting: Setting, counts: Counts) -> int:
    """torch.save brings one storage at a time from the card, and a sub-group is one storage."""
    if setting.accelerator == "cpu" or setting.optimizer_place != "none":
        return 0
    return FP32_BYTES * (max(counts.sub_groups) if setting.stage else counts.largest_trained)


def resuming_bytes(setting: Setting, counts: Counts, states: ModelStates) -> int:
    """Each rank reads its file whole, while its optimizer is in place already."""
    if not setting.stage:
        return setting.width_bytes * counts.trained + states.optimizer_bytes
    if setting.optimizer_place == "nvme":
        return (FP32_BYTES + MOMENTS_BYTES) * max(counts.sub_groups)
    # Adam has no moments before its first step. On the host, those that were read become its own.
    on_host = setting.optimizer_place == "cpu" or setting.accelerator == "cpu"
    return int((FP32_BYTES + moments_bytes(setting) * (not on_host)) * counts.shard)


def exporting_bytes(shape: Shape, setting: Setting) -> int:
    """Rank 0 writes a file at a time, and may rearrange it. LoRA is merged into it in fp32."""
    width = setting.width_bytes
    file = max(_EXPORT_FILE_BYTES, width * max(shape.largest_tensor, shape.layer_parameters))
    merged = (FP32_BYTES + width) * shape.largest_layer_tensor * bool(setting.lora_rank)
    return 2 * min(file, width * shape.parameters) + merged

"""Weights, gradients and the optimizer's state, and how ZeRO divides them among the ranks."""

import functools
from dataclasses import dataclass

from zerolab.models.shapes import Shape
from zerolab.plan.memory.setting import Setting

Terms = dict[str, int]
"""Bytes, by what they hold."""

FP32_BYTES = 4
MOMENTS_BYTES = 8
"""Adam's two averages, in fp32."""
_EIGHT_BIT_MOMENTS_BYTES = 2 * (1 + FP32_BYTES / 256)
# training/model/nf4.py has the same figure.
_NF4_BLOCK = 64


@dataclass(frozen=True)
class ModelStates:
    """One rank's share, wherever it is offloaded to. These are the ZeRO paper's three terms."""

    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int


@dataclass(frozen=True)
class Counts:
    """Numbers of parameters."""

    total: int
    """With LoRA's adapters."""
    trained: int
    shard: int
    """The trained ones whose optimizer state one rank holds."""
    largest_trained: int
    """In one tensor."""
    largest_trained_in_layer: int
    embedding_trained: int
    sub_groups: tuple[int, ...]
    """The pieces in which a rank steps its shard."""


def share(count: int, ranks: int) -> int:
    return -(-count // ranks)


def stored(shape: Shape, setting: Setting) -> Shape:
    """With the tensors that DeepSpeed holds, splits and gathers."""
    return shape.packed[setting.width_bytes] if setting.quantization else shape


def scales_bytes(shape: Shape, setting: Setting) -> int:
    """Of the 4-bit weights. Every rank keeps all of them on its device."""
    blocks = sum(shape.linear_tensors) // _NF4_BLOCK if setting.quantization else 0
    return blocks + blocks // 256 * FP32_BYTES if setting.nested_scales else blocks * FP32_BYTES


def moments_bytes(setting: Setting) -> float:
    """For each trained parameter."""
    return _EIGHT_BIT_MOMENTS_BYTES if setting.eight_bit_adam else MOMENTS_BYTES


def count(shape: Shape, setting: Setting) -> Counts:
    adapters = shape.lora_parameters(setting.lora_rank or 0)
    adapters += (shape.lora_width - shape.lora_inputs) * setting.dora
    spared = setting.spared_parameters - setting.spared_parameters // (2 * setting.width_bytes)
    rows = setting.token_rows * shape.hidden_size * (1 if shape.tied else 2)
    trained = (adapters or shape.language_parameters) + rows
    shard = share(trained, setting.ranks) if setting.stage else trained
    sub_groups: tuple[int, ...] = (shard,)
    if setting.stage == 3 and shard > setting.sub_group_size:
        tensors = (share(adapters, shape.layers),) * shape.layers if adapters else shape.tensors
        sub_groups = _sub_groups(tensors, setting.ranks, setting.sub_group_size)
    adapter = (setting.lora_rank or 0) * max(shape.mlp_size, shape.hidden_size)
    return Counts(
        # Under LoRA, the new rows are there frozen too.
        total=stored(shape, setting).parameters + spared + rows + (adapters and adapters + rows),
        trained=trained,
        shard=shard,
        largest_trained=adapter or shape.largest_tensor,
        largest_trained_in_layer=adapter or shape.largest_layer_tensor,
        embedding_trained=0 if adapters else shape.embedding_parameters,
        sub_groups=sub_groups,
    )


@functools.lru_cache(256)
def _sub_groups(tensors: tuple[int, ...], ranks: int, size: int) -> tuple[int, ...]:
    """Stage 3 closes a group with the tensor that takes it past `sub_group_size`."""
    groups, filled = [], 0
    for tensor in tensors:
        filled += share(tensor, ranks)
        if filled >= size:
            groups.append(filled)
            filled = 0
    return (*groups, filled) if filled else tuple(groups)


def model_states(shape: Shape, setting: Setting) -> ModelStates:
    return states_of(count(shape, setting), setting)


def states_of(counts: Counts, setting: Setting) -> ModelStates:
    stage, width = setting.stage, setting.width_bytes
    # fp32 weights are their own master copy, except that stages 1 and 2 and offloading clone them.
    has_master = width < FP32_BYTES or stage in (1, 2) or setting.offload != "none"
    gradient_bytes = FP32_BYTES if setting.fp32_gradients else width
    return ModelStates(
        weights_bytes=width * (share(counts.total, setting.ranks) if stage == 3 else counts.total),
        gradients_bytes=gradient_bytes * (counts.shard if stage >= 2 else counts.trained),
        optimizer_bytes=int((FP32_BYTES * has_master + moments_bytes(setting)) * counts.shard),
    )


def gathered_parameters(shape: Shape, setting: Setting) -> int:
    """How many stage 3 holds whole at one time."""
    shape = stored(shape, setting)
    # Every module fetches one more bucket ahead, so even a small bucket soon fills
    # max_live_parameters. Apart from that, the end of the forward pass is kept for the way back.
    ahead = setting.max_live_parameters * (setting.prefetch_bucket_size > 0)
    module = shape.layer_parameters if shape.experts_per_token else shape.largest_layer_tensor
    kept = max(setting.max_reuse_distance // 2, shape.largest_tensor) + module
    small = _persistent(shape.tensors, setting.param_persistence_threshold)
    return min(shape.parameters, max(kept, ahead) + small)


@functools.lru_cache(256)
def _persistent(tensors: tuple[int, ...], threshold: int) -> int:
    return sum(tensor for tensor in tensors if tensor <= threshold)

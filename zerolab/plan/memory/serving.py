"""What a model server holds in memory, with each engine."""

import math
from dataclasses import dataclass

from zerolab.lab.units import GIB, MIB
from zerolab.models.shapes import Shape
from zerolab.training.contract.serving import PAGE_TOKENS, STEP_TOKENS, VLLM_STEP_TOKENS, Serving

PROCESS_BYTES = GIB
"""Python with torch and transformers, before any model."""
GPU_HOST_BYTES = 4 * GIB
"""What a process with a model on a GPU takes of RAM: CUDA's libraries, and tensors on their way."""
VLLM_HOST_BYTES = 4 * GIB
"""The gate, and vLLM's own server and scheduler."""
VLLM_SHARE = 0.9
"""Of a card's memory. vLLM fills this much, and gives its cache all that is left."""
_CUDA_BYTES = 820 * MIB
_GRAPHS_AND_NCCL_BYTES = GIB
_MARGIN = 1.1
_SCALES_BITS = 0.5


@dataclass(frozen=True)
class Weights:
    bits: int | None = None
    """Of the layers of a model that is stored quantised."""
    lora_rank: int = 0
    """The highest among its adapters."""


@dataclass(frozen=True)
class Needs:
    weights_bytes: int
    cache_bytes: int
    working_bytes: int
    """A step's tensors, the process or CUDA's context, and the margin."""

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.cache_bytes + self.working_bytes

    def __str__(self) -> str:
        sizes = self.total_bytes, self.weights_bytes, self.cache_bytes, self.working_bytes
        total, weights, cache, working = (f"{size / GIB:.1f} GiB" for size in sizes)
        return f"{total} (weights {weights}, cache {cache}, working memory {working})"


def _width(settings: Serving) -> int:
    return 4 if settings.precision == "fp32" else 2


def _step_bytes(shape: Shape, settings: Serving, tokens: int) -> int:
    layers = tokens * (3 * shape.mlp_size + 8 * shape.hidden_size) * _width(settings)
    return layers + (2 * settings.max_batch + 8) * shape.vocabulary * 4


def transformers_needs(shape: Shape, settings: Serving, gpu: bool) -> Needs:
    """Each name that is served has weights and a cache of its own."""
    width, copies = _width(settings), len(settings.adapters)
    tokens, step = settings.cache_tokens, max(STEP_TOKENS, settings.max_batch)
    # transformers keeps two pages beside those in use.
    cache = (tokens + 2 * PAGE_TOKENS) * shape.layers * 2 * shape.kv_heads * shape.head_dim * width
    # Each layer copies its keys and values out of the cache, and repeats them for every head.
    read = tokens * 2 * (shape.kv_heads + shape.heads) * shape.head_dim * width
    # Gemma 2's capped scores rule out fused attention, as unknown layers may.
    scores = 3 * 4 * shape.heads if shape.style in ("gemma2", "traced") else 0
    attention = step * (tokens + step) * (3 * width + scores)
    weights = shape.parameters * width
    tensors = weights + cache + read + attention + _step_bytes(shape, settings, step)
    total = math.ceil(copies * tensors * _MARGIN) + (_CUDA_BYTES if gpu else PROCESS_BYTES)
    return Needs(copies * weights, copies * cache, total - copies * (weights + cache))


def vllm_needs(shape: Shape, stored: Weights, settings: Serving, gpus: int) -> Needs:
    """On each of `gpus` cards, or with 0 in RAM."""
    width, split = _width(settings), settings.tensor_parallel
    stages = max(1, gpus) // split
    share = math.ceil(shape.layers / stages) / shape.layers
    matrix = shape.vocabulary * shape.hidden_size
    in_layers = shape.language_parameters - matrix * (1 if shape.tied else 2)
    bits = stored.bits + _SCALES_BITS if stored.bits else 8 if settings.quantization else 8 * width
    # The embedding and the head stay in 16 bits, and go to the first and the last stage.
    outside = matrix * (1 if shape.tied or stages > 1 else 2) * width
    # Each adapter's place is as large as the highest rank. Its matrices are only partly split.
    adapters = sum(map(bool, settings.adapters.values())) * stored.lora_rank * shape.lora_width
    weights = math.ceil((in_layers * share * bits / 8 + outside) / split + adapters * share * width)
    heads = math.ceil(shape.kv_heads / split)
    cache = round(settings.cache_tokens * shape.layers * share) * 2 * heads * shape.head_dim * width
    step = _step_bytes(shape, settings, max(VLLM_STEP_TOKENS, settings.max_batch))
    processes = _CUDA_BYTES + _GRAPHS_AND_NCCL_BYTES if gpus else VLLM_HOST_BYTES
    return Needs(weights, cache, step + processes)

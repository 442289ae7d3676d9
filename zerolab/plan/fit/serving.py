"""A model server: its context, its cache, and whether those fit beside the weights."""

import math
from dataclasses import dataclass

from zerolab.errors import UsageError, ZerolabError
from zerolab.lab.units import GIB, MIB
from zerolab.models.model import Model
from zerolab.models.shapes import Shape
from zerolab.plan.fit.room import gib
from zerolab.training.contract.serving import PAGE_TOKENS, STEP_TOKENS, Serving

USUAL_CONTEXT = 4096
PROCESS_BYTES = GIB
"""Python with torch, transformers and Ray Serve, before any model."""
GPU_HOST_BYTES = 4 * GIB
"""What the server of a model on a GPU takes of RAM: CUDA's libraries, and tensors on their way."""
RAY_BYTES = GIB
_CUDA_BYTES = 820 * MIB
_MARGIN = 1.1
_LEAST_CONTEXT = 16


@dataclass(frozen=True)
class Device:
    name: str
    """Follows "of memory" in a sentence."""
    memory_bytes: int | None
    """None for a card that the lab does not name."""
    gpu: bool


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
        return (
            f"{gib(self.total_bytes)} (weights {gib(self.weights_bytes)}, cache "
            f"{gib(self.cache_bytes)}, working memory {gib(self.working_bytes)})"
        )


@dataclass(frozen=True)
class ServerPlan:
    settings: Serving
    needs: Needs | None
    """None if the model's sizes are not known."""
    notes: list[str]


def needs_of(shape: Shape, settings: Serving, gpu: bool) -> Needs:
    width = 4 if settings.precision == "fp32" else 2
    tokens, step = settings.cache_tokens, max(STEP_TOKENS, settings.max_batch)
    # transformers keeps two pages beside those in use.
    cache = (tokens + 2 * PAGE_TOKENS) * shape.layers * 2 * shape.kv_heads * shape.head_dim * width
    # Each layer copies its keys and values out of the cache, and repeats them for every head.
    read = tokens * 2 * (shape.kv_heads + shape.heads) * shape.head_dim * width
    # Gemma 2's capped scores rule out fused attention, as unknown layers may.
    scores = 3 * 4 * shape.heads if shape.style in ("gemma2", "traced") else 0
    attention = step * (tokens + step) * (3 * width + scores)
    layers = step * (3 * shape.mlp_size + 8 * shape.hidden_size) * width
    logits = (2 * settings.max_batch + 8) * shape.vocabulary * 4
    weights = shape.parameters * width
    tensors = weights + cache + read + attention + layers + logits
    base = _CUDA_BYTES if gpu else PROCESS_BYTES
    return Needs(weights, cache, math.ceil(tensors * _MARGIN) + base - weights - cache)


def plan_server(model: Model, asked: Serving, context: int | None, device: Device) -> ServerPlan:
    """`asked` has all but the context and the cache, which is the largest that fits and is used."""
    limit, notes = model.max_length, []
    if context and limit and context > limit:
        raise UsageError(
            f"--context {context} is more than the {limit} tokens that the model takes",
            f"use at most {limit}",
        )
    length = context or min(USUAL_CONTEXT, limit or USUAL_CONTEXT)

    def sized(length: int, requests: int) -> Serving:
        cache_tokens = asked.in_pages(length) * requests
        return asked.model_copy(update={"context": length, "cache_tokens": cache_tokens})

    shape, room = model.shape, device.memory_bytes
    if not (shape and room):
        why = model.why_no_shape or "the lab's nodes do not name their cards"
        settings = sized(length, min(asked.max_batch, 4))
        needs = needs_of(shape, settings, device.gpu) if shape else None
        return ServerPlan(settings, needs, [f"memory was not checked: {why}."])

    def fits(length: int, requests: int) -> bool:
        return needs_of(shape, sized(length, requests), device.gpu).total_bytes <= room

    requests = next((n for n in range(asked.max_batch, 0, -1) if fits(length, n)), 0)
    if not requests:
        halves = (length >> times for times in range(1, length.bit_length()))
        shorter = next((n for n in halves if n >= _LEAST_CONTEXT and fits(n, 1)), None)
        larger = "a larger card, with --node" if device.gpu else "more memory"
        raise ZerolabError(
            f"with a context of {length} tokens the server needs "
            f"{needs_of(shape, sized(length, 1), device.gpu)}, and there is {gib(room)} of "
            f"memory {device.name}",
            f"use --context {shorter}"
            if shorter
            else f"no context is short enough: it takes {larger}",
        )
    if requests < asked.max_batch:
        notes.append(
            f"the cache holds {requests} of --max-batch {asked.max_batch} requests at the full "
            "context; more fit if they set max_tokens."
        )
    settings = sized(length, requests)
    return ServerPlan(settings, needs_of(shape, settings, device.gpu), notes)

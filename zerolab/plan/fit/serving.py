"""A model server: its cards, its context and its cache, and whether those fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from zerolab.errors import UsageError, ZerolabError
from zerolab.lab.problems import either
from zerolab.models.model import Model
from zerolab.models.shapes import Shape
from zerolab.plan.fit.room import gib
from zerolab.plan.memory.serving import (
    VLLM_SHARE,
    Needs,
    Weights,
    transformers_needs,
    vllm_needs,
)
from zerolab.training.contract.serving import Serving

USUAL_CONTEXT = 4096
_LEAST_CONTEXT = 16
_UNCHECKED_REQUESTS = 4


@dataclass(frozen=True)
class Device:
    name: str
    """Follows "of memory" in a sentence."""
    memory_bytes: int | None
    """Of each card. None for cards that the lab does not name."""
    gpu: bool
    counts: tuple[int, ...] = (1,)
    """How many cards of one node the server may take, fewest first."""


@dataclass(frozen=True)
class ServerPlan:
    settings: Serving
    cards: int
    """Also 1 on a CPU."""
    needs: Needs | None
    """On each card. None if the model's sizes are not known."""
    notes: list[str]


def _tensor_parallel(shape: Shape, cards: int) -> int:
    """The most cards among which a layer's heads divide. The layers are divided among the rest."""
    return max(
        count
        for count in range(1, cards + 1)
        if not (cards % count or shape.heads % count or shape.mlp_size % count)
        if not (shape.kv_heads % count and count % shape.kv_heads)
    )


@dataclass(frozen=True)
class _Case:
    shape: Shape
    weights: Weights
    asked: Serving
    device: Device
    length: int

    def sized(self, cards: int, requests: int) -> tuple[Serving, Needs]:
        split = _tensor_parallel(self.shape, cards)
        settings = _with_cache(self.asked, self.length, requests, tensor_parallel=split)
        if settings.engine == "transformers":
            return settings, transformers_needs(self.shape, settings, self.device.gpu)
        needs = vllm_needs(self.shape, self.weights, settings, cards if self.device.gpu else 0)
        return settings.model_copy(update={"cache_bytes": needs.cache_bytes}), needs

    @property
    def room_bytes(self) -> int:
        share = VLLM_SHARE if self.device.gpu and self.asked.engine == "vllm" else 1
        return int((self.device.memory_bytes or 0) * share)

    def fits(self, cards: int, requests: int = 1) -> bool:
        return self.sized(cards, requests)[1].total_bytes <= self.room_bytes

    @property
    def fewest_cards(self) -> int | None:
        return next(filter(self.fits, self.device.counts), None)


def _with_cache(asked: Serving, length: int, requests: int, **more: object) -> Serving:
    cache_tokens = asked.in_pages(length) * requests
    return asked.model_copy(update={"context": length, "cache_tokens": cache_tokens, **more})


def plan_server(
    model: Model, weights: Weights, asked: Serving, context: int | None, device: Device
) -> ServerPlan:
    """On the fewest cards that hold one full context, with the largest cache that is of use."""
    limit, notes = model.max_length, []
    if context and limit and context > limit:
        raise UsageError(
            f"--context {context} is more than the {limit} tokens that the model takes",
            f"use at most {limit}",
        )
    length = context or min(USUAL_CONTEXT, limit or USUAL_CONTEXT)
    if not (model.shape and device.memory_bytes):
        why = model.why_no_shape or "the lab's nodes do not name their cards"
        requests, cards = min(asked.max_batch, _UNCHECKED_REQUESTS), device.counts[0]
        unchecked = [f"memory was not checked: {why}."]
        if not model.shape:
            return ServerPlan(_with_cache(asked, length, requests), cards, None, unchecked)
        settings, needs = _Case(model.shape, weights, asked, device, length).sized(cards, requests)
        return ServerPlan(settings, cards, needs, unchecked)
    case = _Case(model.shape, weights, asked, device, length)
    if not (fewest := case.fewest_cards):
        most = device.counts[-1]
        raise ZerolabError(
            f"with a context of {length} tokens the server needs {case.sized(most, 1)[1]}"
            f"{f' on each of {most} cards' if most > 1 else ''}, and there is "
            f"{gib(case.room_bytes)} of memory {device.name}",
            f"use {either(_ways_out(case))}",
        )
    requests = next(n for n in range(asked.max_batch, 0, -1) if case.fits(fewest, n))
    if requests < asked.max_batch:
        how = "are shorter" if asked.engine == "vllm" else "set max_tokens"
        notes.append(
            f"the cache holds {requests} of --max-batch {asked.max_batch} requests at the full "
            f"context; more fit if they {how}."
        )
    settings, needs = case.sized(fewest, requests)
    return ServerPlan(settings, fewest, needs, notes)


def _ways_out(case: _Case) -> Iterator[str]:
    """Each option that is named has been found to fit."""
    halves = (case.length >> times for times in range(1, case.length.bit_length()))
    lengths = (n for n in halves if n >= _LEAST_CONTEXT and replace(case, length=n).fewest_cards)
    if shorter := next(lengths, None):
        yield f"--context {shorter}"
    if not case.device.gpu:
        yield "more memory"
        return
    if case.asked.engine == "vllm" and case.weights.bits is None:
        in_fp8 = case.asked.model_copy(update={"quantization": "fp8"})
        if not case.asked.quantization and replace(case, asked=in_fp8).fewest_cards:
            yield "--quantization fp8"
        if replace(case, weights=replace(case.weights, bits=4)).fewest_cards:
            yield "a copy of the model in 4 bits (AWQ or GPTQ)"
    if case.asked.engine == "vllm":
        more = (n for n in (2, 4, 8) if n > case.device.counts[-1] and case.fits(n))
        if cards := next(more, None):
            yield f"{cards} such cards of one node"
    yield "a larger card, with --node"

"""Replaces the model's forward pass with one that returns a micro-batch's cross-entropy."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from zerolab.training.engine.batching import MicroBatch
from zerolab.training.kernels import attention
from zerolab.training.kernels.checks import UnfitError
from zerolab.training.kernels.losses import SlicedLoss
from zerolab.training.model.architecture import inside_peft
from zerolab.training.model.token_rows import added_logits
from zerolab.training.patches.private_names import attention_implementation
from zerolab.training.patches.weight_views import releasing_views


class Objective:
    """Starts with the plain paths. `fast_paths` turns on those that pass their checks."""

    def __init__(self, model: Any) -> None:
        self.model = inside_peft(model)
        self.head = self.model.get_output_embeddings()
        self.dtype = self.model.get_input_embeddings().weight.dtype
        self.text_config = self.model.config.get_text_config()
        self.own_attention = attention_implementation(self.text_config)
        self.packs = self.in_one_kernel = False
        self.sliced: SlicedLoss | None = None
        self.attention_kinds: set[attention.Kind] = set()
        self.plain_forward, self._project = self.model.forward, self.head.forward
        # Replaced, not bypassed: ZeRO-3 gathers a module's weights in the hooks around its call.
        model.forward, self.head.forward = self._forward, self._head_forward

    def set_packing(self, packs: bool) -> None:
        self.packs = packs
        name, config = attention.NAME if packs else self.own_attention, self.model.config
        parts = [key for key in config.sub_configs if getattr(config, key) is self.text_config]
        self.model.set_attn_implementation(dict.fromkeys(parts, name) or name)

    def require_plain_head(self) -> None:
        """What the sliced loss needs, as far as the model's build shows it."""
        if type(self.head) is not torch.nn.Linear:
            raise UnfitError("the model's head is not one linear layer")
        if self.model.base_model is self.model:
            raise UnfitError("the model cannot be run without its head")

    def require_plain_masks(self, sequence_length: int) -> None:
        """After a packed pass. A short one shows no limit that only the model's mask would keep."""
        config = self.text_config
        layers = set(getattr(config, "layer_types", None) or ())
        if others := layers - {"full_attention", "sliding_attention"}:
            raise UnfitError(f"the model has layers of the type {min(others)}")
        window = getattr(config, "sliding_window", None) or sequence_length
        has_window = "sliding_attention" in layers or (
            not layers and hasattr(type(config), "sliding_window")
        )
        told = any(kind.window for kind in self.attention_kinds)
        if has_window and window < sequence_length and not told:
            raise UnfitError("the model does not tell its attention of its sliding window")

    def inputs(self, batch: MicroBatch) -> dict[str, Any]:
        # No attention mask: padding comes last, where no real token looks, and a mask would rule
        # out the attention kernel that takes the least memory.
        inputs: dict[str, Any] = {"input_ids": batch.ids, "use_cache": False}
        if batch.bounds is not None:
            inputs["position_ids"] = batch.positions
            inputs["documents"] = attention.Documents(
                batch.lengths,
                batch.bounds,
                self.own_attention == "eager",
                self.in_one_kernel,
                self.attention_kinds,
            )
        return inputs

    def _forward(
        self, batch: MicroBatch, scale: float | None = 1.0, as_logits: bool = False
    ) -> Any:
        """The sum, with `SlicedLoss`'s `scale`. Without one, each learned token's own loss.

        `as_logits` is for the checks.
        """
        with releasing_views(self.model):
            return self._loss(batch, scale, as_logits)

    def _loss(self, batch: MicroBatch, scale: float | None, as_logits: bool) -> Any:
        inputs = self.inputs(batch)
        if not self.sliced:
            logits = (
                self.plain_forward(**inputs)
                .logits.flatten(0, 1)
                .index_select(0, batch.label_positions)
            )
            logits, reduction = logits.float(), "none" if scale is None else "sum"
            return logits if as_logits else cross_entropy(logits, batch.labels, reduction=reduction)
        hidden = (
            self.model.base_model(**inputs)[0].flatten(0, 1).index_select(0, batch.label_positions)
        )
        if not as_logits:
            return self.head(hidden, targets=batch.labels, scale=scale)
        logits, cap = self.head(hidden).float(), self.sliced.cap
        return (logits / cap).tanh() * cap if cap else logits

    def _head_forward(
        self, hidden: torch.Tensor, targets: torch.Tensor | None = None, scale: float | None = 1.0
    ) -> Any:
        if targets is None:
            return self._project(hidden)
        assert self.sliced
        added = added_logits(self.head, hidden)
        if scale is None:
            return self.sliced.each(hidden, self.head.weight, self.head.bias, targets, added)
        return self.sliced(hidden, self.head.weight, self.head.bias, targets, scale, added)


@contextlib.contextmanager
def evaluating(engine: Any) -> Iterator[None]:
    engine.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        engine.train()
        if engine.zero_optimization_stage() == 3:
            # It has fetched weights for a backward pass that does not come.
            engine.optimizer.empty_partition_cache()

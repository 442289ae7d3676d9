"""torch's attention as a card would run it: which kernel it picks, and what that keeps."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from zerolab.training.patches import attention_kernels

_LARGEST_FLASH_HEAD = 256
_ALIGNMENT_BYTES = 16


class _Fused(torch.autograd.Function):
    """Keeps its inputs, its output and each row's sum, and never the scores."""

    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, mask: Any) -> Any:
        rows, heads, tokens, _ = query.shape
        output = query.new_empty(rows, tokens, heads, value.size(-1)).transpose(1, 2)
        sums = query.new_empty(rows, heads, tokens, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, mask, output, sums)
        return output

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        query, key, value, mask, *_rest = ctx.saved_tensors
        summed = torch.empty_like(query, dtype=torch.float32)
        scores = query.new_empty(*query.shape[:3], key.size(2)) if ctx.needs_input_grad[3] else None
        of_mask = None if scores is None else scores.sum_to_size(mask.shape)
        return summed.to(query.dtype), torch.empty_like(key), torch.empty_like(value), of_mask


@contextlib.contextmanager
def attention_of(has_flash: bool | None) -> Iterator[set[str]]:
    """Yields the kernels that have been used. None stands for a CPU, whose own choice is kept."""
    used: set[str] = set()
    plain = functional.scaled_dot_product_attention

    def attend(
        query: Any, key: Any, value: Any, attn_mask: Any = None, *more: Any, **how: Any
    ) -> Any:
        sizes = {query.size(-1), value.size(-1)}
        if has_flash is None:
            used.add("CPU")
            return plain(query, key, value, attn_mask, *more, **how)
        if (
            has_flash
            and attn_mask is None
            and len(sizes) == 1
            and max(sizes) <= _LARGEST_FLASH_HEAD
        ):
            used.add("flash")
        elif how.get("enable_gqa") or any(n * query.itemsize % _ALIGNMENT_BYTES for n in sizes):
            used.add("math")
            with sdpa_kernel(SDPBackend.MATH):
                return plain(query, key, value, attn_mask, *more, **how)
        else:
            used.add("memory-efficient")
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = attn_mask.to(query.dtype)
        return _Fused.apply(query, key, value, attn_mask)  # type: ignore[no-untyped-call]

    attention_kernels.repeat_heads(has_flash is False)
    try:
        with mock.patch.object(functional, "scaled_dot_product_attention", attend):
            yield used
    finally:
        attention_kernels.repeat_heads(False)

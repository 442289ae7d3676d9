"""Attention over rows that lie end to end, each of which sees only itself.

transformers builds no mask for an implementation that it does not know, and hands a forward pass's
extra arguments down to it. That is how `Documents` arrives.
"""

import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

NAME = "zerolab_documents"


@dataclass(frozen=True)
class Kind:
    """Of an attention layer."""

    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    window: int | None


@dataclass
class Documents:
    lengths: tuple[int, ...]
    bounds: torch.Tensor
    eager: bool = False
    """The model needs its own attention function, as for a cap on the scores."""
    in_one_kernel: bool = False
    seen: set[Kind] = field(default_factory=set)


def attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    documents: Documents | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (1, heads, tokens, size), and returns (1, tokens, heads, size)."""
    if documents is None or attention_mask is not None:
        raise NotImplementedError("its attention cannot be told where rows end")
    window = options.get("sliding_window")
    documents.seen.add(Kind(query.size(1), key.size(1), key.size(3), value.size(3), window))
    if documents.in_one_kernel and not options.get("dropout"):
        longest, bounds = max(documents.lengths), documents.bounds
        q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
        output: Any = varlen_attn(
            *(q, k, v, bounds, bounds, longest, longest),
            scale=options.get("scaling"),
            window_size=(window - 1 if window and window < longest else -1, 0),
            enable_gqa=query.size(1) != key.size(1),
        )
        return output.unsqueeze(0), None
    one = sdpa_attention_forward
    if documents.eager:
        one = sys.modules[type(module).__module__].eager_attention_forward
    # Split and not sliced: each slice's gradient would be as large as the whole.
    parts = (tensor.split(list(documents.lengths), 2) for tensor in (query, key, value))
    outputs = [
        one(module, q, k, v, _mask(q, window, documents.eager), **options)[0]
        for q, k, v in zip(*parts, strict=True)
    ]
    return torch.cat(outputs, 1) if outputs[1:] else outputs[0], None


def _mask(query: torch.Tensor, window: int | None, eager: bool) -> torch.Tensor | None:
    """Of one row. The fused kernels need none, unless the row outgrows the window."""
    length = query.size(2)
    reach = min(window or length, length)
    if reach == length and not eager:
        return None
    visible = query.new_ones((1, 1, length, length), dtype=torch.bool).tril_().triu_(1 - reach)
    if not eager:
        return visible
    return query.new_zeros(visible.shape).masked_fill_(~visible, torch.finfo(query.dtype).min)


AttentionInterface.register(NAME, attend)

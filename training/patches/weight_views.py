"""Lets ZeRO-3 release a weight of which autograd has saved a view.

DeepSpeed releases a weight by replacing its data, and a view keeps the old data alive. The experts'
grouped product saves a transposed one, so all experts would stay whole on every card. Here autograd
saves the parameter and the view's place in it, and gets the view anew once that is gathered again.
"""

import contextlib
from typing import Any, NamedTuple

import torch


class _View(NamedTuple):
    parameter: torch.Tensor
    size: torch.Size
    stride: tuple[int, ...]
    offset: int


def releasing_views(model: Any) -> contextlib.AbstractContextManager[object]:
    """Around a forward pass."""
    if not hasattr(next(model.parameters()), "ds_id"):
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: torch.Tensor) -> torch.Tensor | _View:
    base = tensor if tensor._base is None else tensor._base
    if not hasattr(base, "ds_id") or base.dtype != tensor.dtype:
        return tensor.detach()
    offset = tensor.storage_offset() - base.storage_offset()
    return _View(base, tensor.size(), tensor.stride(), int(offset))


def _unpack(saved: torch.Tensor | _View) -> torch.Tensor:
    if not isinstance(saved, _View):
        return saved
    whole = saved.parameter.detach()
    return whole.as_strided(saved.size, saved.stride, whole.storage_offset() + saved.offset)

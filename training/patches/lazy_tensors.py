"""Tensors that are made only when used, which torch allows only through a private constructor."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

from zerolab.training.patches.heap import return_freed_memory

_HOST = torch.device("cpu")


class Lazy(torch.Tensor):
    """Has a shape and a type, and has values only for as long as an operation uses it."""

    read: Callable[[], torch.Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, like: torch.Tensor, read: Callable[[], torch.Tensor], device: torch.device = _HOST
    ) -> Self:
        tensor = cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)
        tensor.read = read
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Lazy, lambda tensor: tensor.read(), (args, kwargs or {}))
        return op(*args, **kwargs)


class OnDisk(Lazy):
    @classmethod
    def __torch_dispatch__(cls, *call: Any, **named: Any) -> Any:
        return_freed_memory()
        return super().__torch_dispatch__(*call, **named)

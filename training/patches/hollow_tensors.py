"""Tensors without values, on which a model's own code runs at its full size in no memory.

The meta device alone will not do: models ask for values, to build a mask or to send tokens to their
experts. So small tensors that follow from the tokens stay real, and where a choice depends on a
hollow tensor, it is made on random values. This takes torch's private dispatch hooks.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

_LARGEST_REAL = 2**22
_HOST = torch.device("cpu")
_aten = torch.ops.aten
_results: dict[tuple[Any, str], Any] = {}


class Hollow(torch.Tensor):
    """Says that it is on the CPU. Its `meta` has the storage by which it is counted."""

    meta: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, meta: torch.Tensor) -> Self:
        tensor = cls._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=_HOST
        )
        tensor.meta = meta
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Hollow({list(self.shape)}, {self.dtype})"

    def tolist(self) -> Any:
        return _made_up(self).tolist()

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _run(op, args, kwargs or {})


class Watched(TorchDispatchMode):
    """Tells `seen` the name, the arguments and the resulting tensors of each operation."""

    def __init__(self, seen: Callable[[str, Any, list[torch.Tensor]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._seen = seen

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _run(op, args, kwargs or {})
        self._seen("view" if op.is_view else op.overloadpacket.__name__, args, _tensors(result))
        return result


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return (tensor.meta if isinstance(tensor, Hollow) else tensor).untyped_storage()


def _tensors(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, tuple | list):
        return [tensor for each in tree for tensor in _tensors(each)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def _mapped(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Several times as fast as torch's pytrees, in which most of a trace would be spent."""
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return {key: _mapped(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        return type(tree)(_mapped(function, each) for each in tree)
    return tree


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs = _tensors((args, *kwargs.values()))
    is_hollow = any(isinstance(tensor, Hollow) or tensor.is_meta for tensor in inputs)
    is_in_place = op._schema.is_mutable
    if not is_hollow and (op.is_view or is_in_place):
        return op(*args, **kwargs)
    if is_in_place and torch.Tag.inplace_view not in op.tags and torch.is_tensor(args[0]):
        return kwargs.get("out", args[0])
    try:
        result = _on_meta(op, args, kwargs)
    except (NotImplementedError, RuntimeError):
        if max(map(torch.numel, inputs), default=0) > _LARGEST_REAL:
            raise
        return _on_values(op, args, kwargs)  # it needs values, or fails there with a better message
    if is_in_place:
        return return_and_correct_aliasing(op, args, kwargs, args[0])
    outputs = _tensors(result)
    is_small = max(map(torch.numel, outputs + inputs * is_hollow), default=0) <= _LARGEST_REAL
    is_choice = any(tensor.dtype == torch.int64 for tensor in outputs) and not op.is_view
    if is_small and (is_choice or not is_hollow):
        return _on_values(op, args, kwargs)
    return _mapped(Hollow, result)


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _on_meta(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Most meta kernels are slow Python, so each is asked once about the same shapes."""
    if op.is_view or op._schema.is_mutable or op is _aten._unsafe_view.default:
        return _meta_kernel(op, args, kwargs)
    key = op, repr(_mapped(lambda t: (t.shape, t.stride(), t.dtype), (args, kwargs)))
    if key not in _results:
        _results[key] = _meta_kernel(op, args, kwargs)
    return _mapped(_like, _results[key])


def _meta_kernel(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = _mapped(lambda t: t.meta if isinstance(t, Hollow) else _like(t), (args, kwargs))
    if op is _aten._grouped_mm.default:  # whose own meta kernel takes only bf16
        left, right, ends = args[:3]
        groups = () if right.dim() == 3 else (len(ends),)
        return left.new_empty(*groups, left.size(-2), right.size(-1))
    if "device" in kwargs:
        kwargs = {**kwargs, "device": "meta"}
    return op(*args, **kwargs)


def _on_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not any(isinstance(tensor, Hollow) for tensor in _tensors((args, *kwargs.values()))):
        return op(*args, **kwargs)
    result = op(*_mapped(_made_up, args), **_mapped(_made_up, kwargs))
    return _mapped(lambda t: Hollow(_like(t)) if t.is_floating_point() else t, result)


def _made_up(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, Hollow):
        return tensor
    if not tensor.is_floating_point():
        return torch.zeros(tensor.shape, dtype=tensor.dtype)
    return torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor.dtype)

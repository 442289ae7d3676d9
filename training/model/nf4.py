"""A frozen linear layer whose weight is kept in bitsandbytes' 4-bit format.

bitsandbytes' own layer keeps a view of its weight for the backward pass, so under ZeRO-3 every
layer would stay whole on every card. This one looks the weight up again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from zerolab.training.patches.lazy_tensors import Lazy
from zerolab.training.patches.offline_imports import import_bitsandbytes
from zerolab.training.patches.tensor_by_tensor import mark_loaded

BLOCK = 64
"""So many weights share a scale. The planner has the same figure."""


def bnb() -> Any:
    import_bitsandbytes()
    from bitsandbytes import functional

    return functional


class Nf4Linear(torch.nn.Linear):
    def __init__(self, plain: Any, stored: tuple[torch.Tensor, Any] | None = None) -> None:
        """`stored` is the weight and its state, if the model was published in 4 bits."""
        torch.nn.Module.__init__(self)
        weight, functional = plain.weight.detach(), bnb()
        self.like = torch.empty_like(weight, device="meta")
        """The plain layer's weight, without values."""
        self.is_transposed = isinstance(plain, Conv1D)
        weight = weight.T if self.is_transposed else weight
        self.out_features, self.in_features = weight.shape
        packed, self._state = stored or functional.quantize_4bit(
            weight.contiguous(), blocksize=BLOCK, compress_statistics=True, quant_type="nf4"
        )
        self._state.dtype, self._dequantize = weight.dtype, functional.dequantize_4bit
        self._state.to(weight.device)
        # DeepSpeed wants all parameters in one type. It only ever copies those that are frozen.
        disguised = packed.to(weight.device).view(-1).view(weight.dtype)
        self.packed = torch.nn.Parameter(disguised, requires_grad=False)
        self.register_parameter("bias", plain.bias)
        mark_loaded(self.packed)

    def dequantized(self) -> torch.Tensor:
        whole: torch.Tensor = self._dequantize(self.packed.view(torch.uint8)[:, None], self._state)
        return whole

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """For DoRA, and for models that read a layer's weight or its type."""
        like = self.like.T if self.is_transposed else self.like
        mark_loaded(lazy := Lazy(like, self.dequantized, self._state.absmax.device))
        return lazy

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        apply: Callable[..., torch.Tensor] = _Product.apply
        return apply(input, self)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, layer: Nf4Linear) -> torch.Tensor:
        ctx.layer = layer
        return linear(inputs, layer.dequantized(), layer.bias)

    @staticmethod
    def backward(ctx: Any, *outer: torch.Tensor) -> Any:
        return outer[0] @ ctx.layer.dequantized(), None

"""A frozen layer and its adapter as one operation.

PEFT makes the adapter's output, scales it and adds it, each at the layer's full width, and does
the same on the way back. Here the matrix products add to the layer's own results.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import linear


def fusable_layers(model: Any) -> list[Any]:
    """None under ZeRO-3, which gathers a weight only for its own module's call."""
    return [
        layer
        for layer in model.modules()
        if "default" in getattr(layer, "lora_A", ())
        and (type(layer.base_layer) is torch.nn.Linear or _is_4_bit(layer.base_layer))
        and isinstance(layer.lora_dropout["default"], torch.nn.Identity)
        and not layer.lora_variant
        and not hasattr(layer.lora_A["default"].weight, "ds_id")
    ]


def install(layers: list[Any], undo: contextlib.ExitStack) -> None:
    for layer in layers:
        layer.forward = functools.partial(_forward, layer)
        undo.callback(delattr, layer, "forward")


def _forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    apply: Callable[..., torch.Tensor] = _Adapted.apply
    flat = inputs.reshape(-1, inputs.shape[-1])
    outputs = apply(flat, down, up, layer.base_layer, layer.scaling["default"])
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _is_4_bit(base: Any) -> bool:
    return hasattr(base, "dequantized")


def _weight(base: Any) -> torch.Tensor:
    weight: torch.Tensor = base.dequantized() if _is_4_bit(base) else base.weight
    return weight


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, down: torch.Tensor, up: torch.Tensor, base: Any, by: float
    ) -> torch.Tensor:
        narrow = linear(inputs, down)
        ctx.save_for_backward(inputs, narrow, down, up)
        ctx.base, ctx.by = base, by
        return linear(inputs, _weight(base), base.bias).addmm_(narrow, up.T, alpha=by)

    @staticmethod
    def backward(ctx: Any, *outer: torch.Tensor) -> Any:
        [wide], (inputs, narrow, down, up) = outer, ctx.saved_tensors
        of_narrow, of_inputs = (wide @ up).mul_(ctx.by), None
        if ctx.needs_input_grad[0]:
            of_inputs = (wide @ _weight(ctx.base)).addmm_(of_narrow, down)
        return of_inputs, of_narrow.T @ inputs, (wide.T @ narrow).mul_(ctx.by), None, None

"""Liger's kernels for the norms, the gated MLPs and the rotary embedding.

A layer gets a kernel only if that gives the layer's own results and gradients on made-up weights.
Liger's patches go by the model's name, and cannot be taken back.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from zerolab.training.kernels.checks import UnfitError, agree

Random = Callable[..., torch.Tensor]
_MLP_PARTS = ("gate_proj", "up_proj", "down_proj")


def install(model: Any, random: Random, undo: contextlib.ExitStack) -> None:
    """`random` makes a tensor of a given shape, on the device and of the model's type."""
    swaps = [*_layers(model, random), *_rotary(model, random)]
    if not swaps:
        raise UnfitError("Liger has none for this model's layers")
    for owner, name, function in swaps:
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, function)


def _layers(model: Any, random: Random) -> Iterator[tuple[Any, str, Any]]:
    from liger_kernel.transformers.functional import liger_geglu, liger_rms_norm, liger_swiglu

    def norm(offset: float, casting: str, layer: Any, hidden: torch.Tensor) -> Any:
        epsilon = getattr(layer, "variance_epsilon", None) or layer.eps
        return liger_rms_norm(hidden, layer.weight, epsilon, offset, casting, in_place=False)

    def mlp(product: Any, layer: Any, hidden: torch.Tensor) -> Any:
        return layer.down_proj(product(layer.gate_proj(hidden), layer.up_proj(hidden)))

    for layer in model.modules():
        weight = layer._parameters.get("weight")
        if type(layer).__name__.endswith("RMSNorm") and weight is not None:
            size = getattr(weight, "ds_shape", weight.shape)[-1]
            inputs = [random(2, 3, size), random(size)]
            options = [functools.partial(norm, *way) for way in ((0.0, "llama"), (1.0, "gemma"))]
        elif set(layer._modules) == {*_MLP_PARTS, "act_fn"}:
            # Some values are large, so that a layer that clamps them shows it. In fp32 first, since
            # the two activations are too alike for 16 bits to tell them apart.
            inputs = [(random(2, 8, 64) * random(64).exp()).float()]
            options = [functools.partial(mlp, product) for product in (liger_swiglu, liger_geglu)]
        else:
            continue
        plain = functools.partial(_on_stand_in, type(layer).forward, layer)
        dtypes = dict.fromkeys((inputs[0].dtype, model.dtype))
        for option in options:
            fast = functools.partial(_on_stand_in, option, layer)
            if all(agree(fast, plain, [t.to(dtype) for t in inputs]) for dtype in dtypes):
                yield layer, "forward", functools.partial(option, layer)
                break


def _on_stand_in(
    forward: Any, layer: Any, hidden: torch.Tensor, weight: torch.Tensor | None = None
) -> Any:
    """The layer's own weights may be partitioned, and must get no gradients."""
    stand_in = copy.copy(layer)
    stand_in._parameters = {"weight": weight}
    if weight is None:
        parts = (torch.clone, lambda tensor: tensor.flip(-1), torch.clone)
        stand_in._modules = dict(zip(_MLP_PARTS, parts, strict=True), act_fn=layer.act_fn.forward)
    return forward(stand_in, hidden)


def _rotary(model: Any, random: Random) -> Iterator[tuple[Any, str, Any]]:
    from liger_kernel.transformers.functional import liger_rope

    source = sys.modules[type(model).__module__]
    if not (plain := getattr(source, "apply_rotary_pos_emb", None)):
        return

    def fast(*given: Any, **options: Any) -> Any:
        """Some models turn only a part of each head, or lay their tensors out otherwise."""
        if options or len(given) != 4 or given[0].shape[2:] != given[2].shape[1:]:
            return plain(*given, **options)
        return liger_rope(*given)

    angles = random(1, 5, 32).repeat(1, 1, 2)
    fast_turn, plain_turn = (
        lambda query, key, turn=turn: turn(query, key, angles.cos(), angles.sin())
        for turn in (fast, plain)
    )
    if agree(fast_turn, plain_turn, [random(2, 5, heads, 64).transpose(1, 2) for heads in (4, 2)]):
        yield source, "apply_rotary_pos_emb", fast

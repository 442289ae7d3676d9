"""Loads a model for QLoRA. No rank holds more than one of its linear layers unquantised."""

import functools
from typing import Any

import deepspeed
import torch

from zerolab.training.model.adapters import adaptable_layers
from zerolab.training.model.base_files import FourBit, Tensors
from zerolab.training.model.nf4 import BLOCK, Nf4Linear
from zerolab.training.patches.lazy_tensors import OnDisk
from zerolab.training.patches.tensor_by_tensor import tied_names
from zerolab.training.patches.weight_names import loaded_as


def quantized_layers(model: Any) -> dict[str, Any]:
    """Those that could take an adapter, whether or not the run gives them one."""
    tied = tied_names(model)
    return {
        name: layer
        for name, layer in adaptable_layers(model).items()
        if layer.weight.numel() % BLOCK == 0 and f"{name}.weight" not in tied
    }


def random_weights(hollow: Any) -> Tensors:
    """For a config.json. transformers initialises the other tensors, which it finds missing."""
    spread = getattr(hollow.config.get_text_config(), "initializer_range", None) or 0.02

    def drawn(like: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(like, device="cpu").normal_(std=spread)

    likes = {name: layer.weight.detach() for name, layer in quantized_layers(hollow).items()}
    return {
        f"{n}.weight": OnDisk(like, functools.partial(drawn, like)) for n, like in likes.items()
    }


class Quantizer:
    """Takes each tensor as it is loaded to the host: to the device, to 4 bits, and to its shard."""

    def __init__(self, stored: Tensors, device: torch.device, zero3: dict[str, Any] | None) -> None:
        """`zero3` is the DeepSpeed config, if its stage is 3."""
        self._stored, self._device, self._zero3 = stored, device, zero3
        self._to_quantize: dict[str, FourBit | None] | None = None
        self._sharded: Any = None

    def __call__(self, model: Any, name: str) -> None:
        if self._to_quantize is None:
            self._to_quantize = self._choose(model)
        place, _, own_name = name.rpartition(".")
        module = model.get_submodule(place)
        if (
            not isinstance(tensor := getattr(module, own_name), torch.nn.Parameter)
            or tensor.is_meta
        ):
            return
        tensor.data = tensor.data.to(self._device)
        if name in self._to_quantize:
            stored = self._to_quantize[name]
            model.set_submodule(
                place, layer := Nf4Linear(module, None if stored is None else stored.packed())
            )
            tensor = layer.packed
        self._shard(tensor)

    def finish(self, model: Any) -> None:
        """Buffers, and tensors that were not in the files."""
        model.to(self._device)
        for parameter in model.parameters():
            self._shard(parameter)

    def _choose(self, model: Any) -> dict[str, FourBit | None]:
        """A model that was published in 4 bits keeps its values, and the layers that it spared."""
        names = [f"{name}.weight" for name in quantized_layers(model)]
        published = {
            target: tensor
            for name, (target, is_renamed) in loaded_as(
                model, self._stored, model.state_dict()
            ).items()
            if is_renamed and isinstance(tensor := self._stored[name], FourBit)
        }
        return {name: published.get(name) for name in names if name in published or not published}

    def _shard(self, parameter: Any) -> None:
        if not self._zero3 or hasattr(parameter, "ds_id"):
            return
        if self._sharded is None:
            deepspeed.zero.Init(
                torch.nn.ParameterList([parameter]), config_dict_or_path=self._zero3
            )
            self._sharded = parameter
        else:
            self._sharded.convert_to_zero_parameters([parameter])

"""A model of its real class and size that holds no values, and runs one layer of each kind."""

import copy
import functools
from typing import Any

import torch

from zerolab.training.contract.jobs import NO_MODEL
from zerolab.training.contract.settings import Lora
from zerolab.training.model import architecture
from zerolab.training.model.adapters import adaptable_layers, with_adapters
from zerolab.training.patches import private_names
from zerolab.training.patches.hollow_tensors import Hollow


def on_meta(config: Any, dtype: torch.dtype) -> Any:
    kind = architecture.model_class(config)
    own = copy.deepcopy(architecture.config_for(kind, config))  # which the model will change
    with torch.device("meta"):
        return private_names.from_config(kind, own, dtype)


def layer_kinds(model: Any) -> dict[str, list[str]]:
    """The names of the layers that are built and set up alike, by the name of the first."""
    layers = architecture.decoder_layers(model)
    types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    kinds: dict[str, list[str]] = {}
    for index, (name, layer) in enumerate(layers.items()):
        settings = [
            (key, value)
            for module in layer.modules()
            for key, value in vars(module).items()
            if isinstance(value, int | str | None) and not key.endswith(("idx", "index", "_id"))
        ]
        shapes = [(key, parameter.shape) for key, parameter in layer.named_parameters()]
        kinds.setdefault(repr((types[index : index + 1], settings, shapes)), []).append(name)
    return {names[0]: names for names in kinds.values()}


def hollow_model(config: Any, dtype: torch.dtype, lora: bool, kinds: dict[str, list[str]]) -> Any:
    """As the loop would train it, with adapters of rank 1."""
    model = adapted = on_meta(config, dtype)
    for name in architecture.tower_parameters(model):
        model.get_parameter(name).requires_grad_(False)
    if lora:
        skipped = tuple(f"{name}." for names in kinds.values() for name in names[1:])
        targets = [name for name in adaptable_layers(model) if not name.startswith(skipped)]
        adapted = with_adapters(model, Lora(rank=1, target_modules=targets), NO_MODEL)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            meta = weight.detach().to("meta", dtype if weight.is_floating_point() else None)
            setattr(module, name, torch.nn.Parameter(Hollow(meta), weight.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, Hollow(buffer.to("meta")))
    for first, *others in kinds.values():
        rest: list[Any] = []
        model.get_submodule(first).register_forward_hook(functools.partial(_remember, rest))
        for name in others:
            model.get_submodule(name).forward = functools.partial(_passed_over, rest)
    # As for every layer but the first, whose input needs no gradient under LoRA.
    model.get_input_embeddings().register_forward_hook(
        lambda _layer, _inputs, output: output.requires_grad_().clone()
    )
    return adapted.train()


def _remember(rest: list[Any], _layer: object, _inputs: object, output: Any) -> None:
    """How many things a layer returns beside its hidden states."""
    if isinstance(output, tuple | list):
        rest[:] = [[None] * len(output[1:])]


def _passed_over(rest: list[Any], *args: Any, **kwargs: Any) -> Any:
    hidden = args[0] if args else kwargs["hidden_states"]
    return (hidden, *rest[0]) if rest else hidden

"""How transformers renames and fuses a checkpoint's tensors, which it keeps to itself."""

import operator
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
import wrapt
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations import deepspeed as integration


def forget_unused_conversions(model: Any) -> None:
    """Its ZeRO-3 loader keeps renamings that it did not use, and saving would reverse them."""
    kept = getattr(model, "_weight_conversions", None) or ()
    model._weight_conversions = [conversion for conversion in kept if conversion.was_used()]


def loaded_as(
    model: Any, stored: Iterable[str], state: dict[str, Any]
) -> dict[str, tuple[str, bool]]:
    """For each name in a checkpoint: its name in `state`, and whether it is only renamed."""
    conversions = get_model_conversion_mapping(model)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    found = {}
    for name in stored:
        target, pattern = rename_source_key(
            name, renamings, converters, model.base_model_prefix, state
        )
        is_own = target not in state and name in state
        found[name] = (name, True) if is_own else (target, pattern is None)
    return found


def load_passed_over(
    model: Any, stored: Mapping[str, torch.Tensor], missing: list[str]
) -> list[str]:
    """Its ZeRO-3 loader also renames a tensor whose name was right. Returns those still missing."""
    import deepspeed

    for name in (name for name in missing if name in stored):
        parameter = model.get_parameter(name)
        with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0), torch.no_grad():
            if torch.distributed.get_rank() == 0:
                parameter.copy_(stored[name])
    return [name for name in missing if name not in stored]


class WithWholeShapes(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A model for conversions, which split and transpose by its parameters' shapes. Under ZeRO-3
    those are empty."""

    def get_parameter(self, name: str) -> torch.Tensor:
        found = operator.attrgetter(name)(self.__wrapped__)
        return torch.empty(
            getattr(found, "ds_shape", found.shape), dtype=found.dtype, device="meta"
        )


def converted(
    model: Any, stored: dict[str, torch.Tensor], state: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """What loading makes of tensors that it splits, joins or transposes, by `state`'s names."""

    class WithState(WithWholeShapes):
        def state_dict(self) -> dict[str, Any]:
            return state

    convert: Any = integration._apply_weight_conversions_to_state_dict
    parts = convert(WithState(model), stored, get_model_conversion_mapping(model))
    return {name: tensor for part in parts for name, tensor in part.items()}


def converting_whole() -> AbstractContextManager[object]:
    """Around loading."""
    convert = integration._apply_weight_conversions_to_state_dict

    def with_shapes(model: Any, *others: Any) -> Any:
        return convert(WithWholeShapes(model), *others)

    return mock.patch.object(integration, convert.__name__, with_shapes)


def garbled_in_adapters(model: Any, layers: Iterable[str]) -> set[str]:
    """Layers whose adapters PEFT would rename as it loads them, and then drop without an error."""
    renamings = [c for c in get_model_conversion_mapping(model) if isinstance(c, WeightRenaming)]
    keys = {name: f"base_model.model.{name}.lora_A.weight" for name in layers}
    return {
        name
        for name, key in keys.items()
        if not key.endswith(rename_source_key(key, renamings, [])[0])
    }

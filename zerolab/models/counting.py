"""The shape of any other architecture, counted by transformers without making its weights."""

import importlib
import itertools
import re
import warnings
from collections.abc import Mapping
from typing import Any

from zerolab.models.families import MAX_LAYERS
from zerolab.models.shapes import Block, Shape

_LAYER = re.compile(r".*?\.\d+\.")


class NotCountedError(Exception):
    """Its text says why."""


def count_shape(config: Mapping[str, Any]) -> Shape:
    """Takes seconds, for the imports. Code that comes with a model is never run."""
    family = config.get("model_type")
    try:
        # By name, since both are optional: nothing else on the way to a plan may need them.
        torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    except ImportError:
        raise NotCountedError(
            f"{family} models are counted by transformers, which is not installed "
            "(it comes with zerolab[train])"
        ) from None
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise NotCountedError(f"transformers {transformers.__version__} has no {family} models")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = transformers.CONFIG_MAPPING[family].from_dict(dict(config))
            if _size(parsed.get_text_config(), "num_hidden_layers") > MAX_LAYERS:
                raise ValueError(f"it has more than {MAX_LAYERS:,} layers")
            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(
                    parsed, trust_remote_code=False
                )
        return _shape_of(family, model, (torch.nn.Linear, transformers.Conv1D))
    except Exception as error:  # each architecture has its own ways to refuse a config
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise NotCountedError(
            f"transformers cannot build this {family} as a language model ({reason})"
        ) from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def _size(config: Any, *keys: str) -> int:
    return next((v for key in keys if type(v := getattr(config, key, None)) is int and v > 0), 0)


def _shape_of(family: str, model: Any, linear_types: tuple[type, ...]) -> Shape:
    config = model.config.get_text_config()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    hidden = _size(config, "hidden_size") or embedding.weight.shape[1]
    heads = _size(config, "num_attention_heads") or 1
    blocks = _blocks(model)
    linears: list[Any] = [
        module for module in model.modules() if isinstance(module, linear_types) and module != head
    ]
    experts = _size(config, "num_local_experts", "num_experts", "n_routed_experts")
    visited = min(experts, _size(config, "num_experts_per_tok"))
    in_experts = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    dense_size = _size(config, "intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner")
    expert_size = _size(config, "moe_intermediate_size") or dense_size
    return Shape(
        family=family,
        style="other",
        hidden_size=hidden,
        layers=_size(config, "num_hidden_layers") or sum(b.repeat for b in blocks),
        heads=heads,
        kv_heads=_size(config, "num_key_value_heads") or heads,
        head_dim=_size(config, "head_dim") or hidden // heads,
        mlp_size=max(dense_size, visited * expert_size) or 4 * hidden,
        vocabulary=embedding.weight.shape[0],
        tied=head is not None and head.weight is embedding.weight,
        blocks=blocks,
        lora_width=sum(sum(module.weight.shape) for module in linears),
        experts_per_token=visited,
        idle_parameters=in_experts * (experts - visited) // experts if visited else 0,
        sliding_window=_size(config, "sliding_window") or None,
    )


def _blocks(model: Any) -> tuple[Block, ...]:
    def layer_of(named: tuple[str, Any]) -> str | None:
        return (match := _LAYER.match(named[0])) and match[0]

    each = [
        (tuple(tensor.numel() for _, tensor in group), layer is not None)
        for layer, group in itertools.groupby(model.named_parameters(), layer_of)
    ]
    return tuple(
        Block(tensors, len(list(run)), is_layer)
        for (tensors, is_layer), run in itertools.groupby(each)
    )

"""The part of a shape that can be read off a model as it is built."""

import itertools
from dataclasses import replace
from typing import Any

from zerolab.models.shapes import Block, Shape
from zerolab.training.model import architecture
from zerolab.training.model.adapters import adaptable_layers


def shape_of(family: str, model: Any) -> Shape:
    config = model.config.get_text_config()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    hidden = _size(config, "hidden_size") or embedding.weight.shape[1]
    heads = _size(config, "num_attention_heads") or 1
    layers, towers = architecture.decoder_layers(model), architecture.tower_parameters(model)
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    language = {name: size for name, size in sizes.items() if name not in towers}
    linears = adaptable_layers(model)
    experts = _size(config, "num_local_experts", "num_experts", "n_routed_experts")
    visited = min(experts, _size(config, "num_experts_per_tok", "top_k_experts"))
    in_experts = sum(size for name, size in language.items() if ".experts." in name)
    dense_size = _size(config, "intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner")
    expert_size = _size(config, "moe_intermediate_size") or dense_size
    return Shape(
        family=family,
        style="traced",
        hidden_size=hidden,
        layers=len(layers),
        heads=heads,
        kv_heads=_size(config, "num_key_value_heads") or heads,
        head_dim=_size(config, "head_dim") or hidden // heads,
        mlp_size=max(dense_size, visited * expert_size) or 4 * hidden,
        vocabulary=(embedding if head is None else head).weight.shape[0],
        tied=head is not None and head.weight is embedding.weight,
        blocks=_blocks(language, tuple(layers), {f"{name}.weight" for name in linears}),
        lora_width=sum(sum(layer.weight.shape) for layer in linears.values()),
        lora_inputs=sum(getattr(each, "in_features", None) or each.nx for each in linears.values()),
        lora_names=tuple(dict.fromkeys(name.rpartition(".")[2] for name in linears)),
        tower_parameters=sum(sizes.values()) - sum(language.values()),
        experts_per_token=visited * bool(in_experts),
        idle_parameters=in_experts * (experts - visited) // experts if visited else 0,
        sliding_window=_size(config, "sliding_window") or None,
    )


def _size(config: Any, *keys: str) -> int:
    # Not getattr, which raises for a value that differs between layers.
    values = (vars(config).get(config.attribute_map.get(key, key)) for key in keys)
    return next((value for value in values if type(value) is int and value > 0), 0)


def _blocks(sizes: dict[str, int], layers: tuple[str, ...], linear: set[str]) -> tuple[Block, ...]:
    def layer_of(name: str) -> str | None:
        return next((layer for layer in layers if name.startswith(f"{layer}.")), None)

    def block(names: list[str], is_layer: bool) -> Block:
        matrices = tuple(at for at, name in enumerate(names) if name in linear)
        return Block(tuple(sizes[name] for name in names), 1, is_layer, matrices)

    each = [block(list(names), bool(layer)) for layer, names in itertools.groupby(sizes, layer_of)]
    return tuple(replace(one, repeat=len(list(run))) for one, run in itertools.groupby(each))

"""Shapes of the common architectures, worked out from config.json as transformers builds them."""

import itertools
from collections.abc import Mapping
from typing import Any

from zerolab.errors import ZerolabError
from zerolab.models.shapes import Block, Shape, Style

MAX_LAYERS = 10_000
_MAX_SIZE = 2**24
_MEND = "mend it, or copy config.json afresh"

_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


def _defaults(*sizes: int | None, **others: object) -> dict[str, Any]:
    return {**dict(zip(_KEYS, sizes, strict=True)), **others}


# What transformers takes for a key that is missing. None is derived from the other sizes.
_DEFAULTS = {
    "llama": _defaults(32000, 4096, 11008, 32, 32, None, None),
    "mistral": _defaults(32000, 4096, 14336, 32, 32, 8, None, sliding_window=4096),
    "qwen2": _defaults(151936, 4096, 22016, 32, 32, 32, None, sliding_window=4096),
    "qwen3": _defaults(151936, 4096, 22016, 32, 32, 32, 128, sliding_window=4096),
    "gemma2": _defaults(256000, 2304, 9216, 26, 8, 4, 256, tie_word_embeddings=True),
    "mixtral": _defaults(32000, 4096, 14336, 32, 32, 8, None, num_experts=8, num_experts_per_tok=2),
    "qwen3_moe": _defaults(151936, 2048, 6144, 24, 32, 4, None, sliding_window=4096)
    | {"num_experts": 128, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 768, "decoder_sparse_step": 1},
    "gpt2": {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
    | {"tie_word_embeddings": True},
}
FAMILIES = tuple(_DEFAULTS)
_ACTIVATIONS = {
    "gpt2": ("activation_function", "gelu_new"),
    "gemma2": ("hidden_activation", "gelu_pytorch_tanh"),
}
_ROPES = ("default", "linear", "dynamic", "yarn", "llama3")
_SWITCHES = ("add_cross_attention", "use_bidirectional_attention", "is_encoder_decoder")
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
_STYLES: dict[str, Style] = {"qwen3": "qwen3", "qwen3_moe": "qwen3", "gemma2": "gemma2"}


class _Config:
    """Checked values, with the family's defaults."""

    def __init__(self, family: str, written: Mapping[str, Any]) -> None:
        self.family = family
        self.values = {**_DEFAULTS[family], **written}

    def spelling(self, key: str, alias: str) -> str:
        return alias if alias in self.values else key

    def size(self, key: str, derived: int | None = None, least: int = 1) -> int:
        value = self.values.get(key)
        if value is None and derived is not None:
            value = derived
        most = MAX_LAYERS if "layer" in key else _MAX_SIZE
        if type(value) is not int or not least <= value <= most:
            message = f"{key} is {value!r}, not a whole number from {least} to {most:,}"
            raise ZerolabError(message, _MEND)
        return value

    def flag(self, key: str) -> bool:
        value = self.values.get(key)
        if not isinstance(value, bool | None):
            raise ZerolabError(f"{key} is {value!r}, not true or false", _MEND)
        return bool(value)


def _divide(whole_key: str, whole: int, part_key: str, part: int) -> int:
    if whole % part:
        raise ZerolabError(f"{whole_key} ({whole}) is not a multiple of {part_key} ({part})", _MEND)
    return whole // part


class _Layer:
    def __init__(self) -> None:
        self.tensors: list[int] = []
        self._linear: list[int] = []
        self.lora_width = self.lora_inputs = 0

    def linear(self, inputs: int, outputs: int, bias: bool) -> None:
        self._linear.append(len(self.tensors))
        self.tensors += [inputs * outputs, outputs] if bias else [inputs * outputs]
        self.lora_width += inputs + outputs
        self.lora_inputs += inputs

    def block(self, repeat: int) -> Block:
        return Block(tuple(self.tensors), repeat, is_layer=True, linear=tuple(self._linear))


def family_shape(config: Mapping[str, Any]) -> Shape | None:
    """None for a model that must be traced. Raises for values that make no model."""
    family = config.get("model_type")
    if family not in FAMILIES or _is_unusual(family, config):
        return None
    return (_gpt2 if family == "gpt2" else _llama_like)(_Config(family, config))


def _is_unusual(family: str, config: Mapping[str, Any]) -> bool:
    """Whether a value changes the layers from those that are counted here, or may be wrong."""
    key, usual = _ACTIVATIONS.get(family, ("hidden_act", "silu"))
    ropes = [config.get(each) or {} for each in ("rope_scaling", "rope_parameters")]
    return (
        config.get(key, usual) != usual
        or config.get("is_causal") is False
        or any(config.get(each) for each in _SWITCHES)
        or not all(isinstance(rope, dict) for rope in ropes)
        or any(rope.get("rope_type", rope.get("type", "default")) not in _ROPES for rope in ropes)
    )


def _llama_like(config: _Config) -> Shape:
    family = config.family
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    _divide("num_attention_heads", heads, "num_key_value_heads", kv_heads)
    if family in ("llama", "gemma2"):
        _divide("hidden_size", hidden, "num_attention_heads", heads)
    head_dim = config.size("head_dim", hidden // heads)
    if head_dim % 2:
        named = "head_dim" if config.values.get("head_dim") else "hidden_size / num_attention_heads"
        message = f"{named} is {head_dim}, and rotary embeddings turn a head's values in pairs"
        raise ZerolabError(message, "make it even")
    experts, visited, expert_size, sparse = _experts(config)
    dense_size = config.size("intermediate_size")

    def layer(has_experts: bool) -> _Layer:
        result = _Layer()
        bias = family not in ("mistral", "mixtral", "qwen2") and config.flag("attention_bias")
        for count in heads, kv_heads, kv_heads:
            result.linear(hidden, count * head_dim, bias or family == "qwen2")
        result.linear(heads * head_dim, hidden, bias)
        result.tensors += [head_dim] * 2 * family.startswith("qwen3")
        if has_experts:
            # All experts lie in two tensors, which are no linear layers and so get no LoRA.
            matrix = experts * expert_size * hidden
            result.tensors += [experts * hidden, 2 * matrix, matrix]
        else:
            bias = family == "llama" and config.flag("mlp_bias")
            for sizes in (hidden, dense_size), (hidden, dense_size), (dense_size, hidden):
                result.linear(*sizes, bias)
        result.tensors += [hidden] * (4 if family == "gemma2" else 2)
        return result

    runs = [(layer(kind), len(list(run))) for kind, run in itertools.groupby(sparse)]
    vocabulary, tied = config.size("vocab_size"), config.flag("tie_word_embeddings")
    if type(pad := config.values.get("pad_token_id")) is int and pad >= vocabulary:
        raise ZerolabError(f"pad_token_id ({pad}) is not below vocab_size ({vocabulary})", _MEND)
    return Shape(
        family=family,
        style=_STYLES.get(family, "llama"),
        hidden_size=hidden,
        layers=len(sparse),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp_size=sum(visited * expert_size if is_ else dense_size for is_ in sparse) // len(sparse),
        vocabulary=vocabulary,
        tied=tied,
        blocks=(
            Block((vocabulary * hidden,)),
            *(kind.block(count) for kind, count in runs),
            Block((hidden,) if tied else (hidden, vocabulary * hidden)),
        ),
        lora_width=sum(kind.lora_width * count for kind, count in runs),
        lora_inputs=sum(kind.lora_inputs * count for kind, count in runs),
        lora_names=_ATTENTION if all(sparse) else _ATTENTION + _MLP,
        experts_per_token=visited * any(sparse),
        idle_parameters=sum(sparse) * (experts - visited) * 3 * expert_size * hidden,
        sliding_window=_sliding_window(config),
    )


def _experts(config: _Config) -> tuple[int, int, int, list[bool]]:
    """How many there are, how many a token visits, their width, and which layers have them."""
    layers = config.size("num_hidden_layers")
    key = config.spelling("num_experts", "num_local_experts")
    is_mixtral = config.family == "mixtral"
    has_key = is_mixtral or config.family == "qwen3_moe"
    if not has_key or not (experts := config.size(key, least=int(is_mixtral))):
        return 0, 0, 0, [False] * layers
    visited = config.size("num_experts_per_tok")
    if visited > experts:
        raise ZerolabError(f"num_experts_per_tok ({visited}) is more than {key} ({experts})", _MEND)
    if is_mixtral:
        return experts, visited, config.size("intermediate_size"), [True] * layers
    dense = config.values.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise ZerolabError(f"mlp_only_layers is {dense!r}, not a list of layers", _MEND)
    step = config.size("decoder_sparse_step")
    sparse = [index not in dense and (index + 1) % step == 0 for index in range(layers)]
    return experts, visited, config.size("moe_intermediate_size"), sparse


def _sliding_window(config: _Config) -> int | None:
    is_qwen = config.family.startswith("qwen")
    is_used = config.flag("use_sliding_window") if is_qwen else config.family != "llama"
    return (config.size("sliding_window", 0, least=0) or None) if is_used else None


def _gpt2(config: _Config) -> Shape:
    hidden_key = config.spelling("n_embd", "hidden_size")
    heads_key = config.spelling("n_head", "num_attention_heads")
    hidden, heads = config.size(hidden_key), config.size(heads_key)
    layers = config.size(config.spelling("n_layer", "num_hidden_layers"))
    positions = config.size(config.spelling("n_positions", "max_position_embeddings"))
    inner = config.size("n_inner", 4 * hidden)
    vocabulary, tied = config.size("vocab_size"), config.flag("tie_word_embeddings")
    layer = _Layer()
    for wide, narrow in (3 * hidden, hidden), (inner, inner):  # attention, then the MLP
        layer.tensors += [hidden, hidden]
        layer.linear(hidden, wide, bias=True)
        layer.linear(narrow, hidden, bias=True)
    return Shape(
        family="gpt2",
        style="gpt2",
        hidden_size=hidden,
        layers=layers,
        heads=heads,
        kv_heads=heads,
        head_dim=_divide(hidden_key, hidden, heads_key, heads),
        mlp_size=inner,
        vocabulary=vocabulary,
        tied=tied,
        blocks=(
            Block((vocabulary * hidden, positions * hidden)),
            layer.block(layers),
            Block((hidden, hidden) if tied else (hidden, hidden, vocabulary * hidden)),
        ),
        lora_width=layer.lora_width * layers,
        lora_inputs=layer.lora_inputs * layers,
        lora_names=("c_attn", "c_proj", "c_fc"),
        dropout=any(config.values.get(key, 0.1) for key in ("attn_pdrop", "resid_pdrop")),
    )

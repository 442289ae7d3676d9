"""The class that a config stands for, and the parts of it that text passes through."""

from typing import Any

import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer

from zerolab.training.errors import UntrainableError

DECODER_ONLY = "use a decoder-only model, or train this one with a `script` of your own"
_ALWAYS_BOTH_WAYS = ("cpmant", "xlnet")
_OTHER_SENSES = ("vision", "audio")


def model_class(config: Any) -> Any:
    """The base's own: for a multimodal model the whole one, so that its export is whole too."""
    _require_causal(config)
    mappings = (
        transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    )
    kinds = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    if not kinds:
        raise UntrainableError(f"{config.model_type} is not a language model", DECODER_ONLY)
    return next((kind for kind in kinds if kind.__name__ in (config.architectures or ())), kinds[0])


def config_for(kind: Any, config: Any) -> Any:
    """A class for text alone takes only that part of a multimodal config."""
    text = config.get_text_config()
    return text if kind.config_class is type(text) else config


def position_limit(config: Any) -> int | None:
    """The longest row that the model takes, if it says."""
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return limit if isinstance(limit, int) and limit > 1 else None


def _require_causal(config: Any) -> None:
    family, text = config.model_type, config.get_text_config()
    if config.is_encoder_decoder or text.is_encoder_decoder:
        raise UntrainableError(f"{family} is an encoder-decoder model", DECODER_ONLY)
    if family in _ALWAYS_BOTH_WAYS:
        raise sees_ahead(family)
    is_encoder = (
        type(text) in transformers.MODEL_FOR_MASKED_LM_MAPPING or family == "bert-generation"
    )
    both_ways = {
        "is_decoder": (False,) * (is_encoder and family != "xlm"),
        "causal": (False,),
        "is_causal": (False,),
        "use_bidirectional_attention": (True, "all"),
    }
    for key, values in both_ways.items():
        if (value := getattr(text, key, None)) in values:
            raise sees_ahead(family, f" ({key} is {str(value).lower()})")


def sees_ahead(family: str, evidence: str = "") -> UntrainableError:
    return UntrainableError(
        f"this {family} model reads text in both directions{evidence}, so it would see each "
        "token that it is to predict",
        DECODER_ONLY,
    )


def tower_parameters(model: Any) -> set[str]:
    """The names of those that only images or sound pass through. They stay as they are."""
    config = model.config
    text = config.get_text_config()
    others = [
        getattr(config, key, None) for key in config.sub_configs if key.startswith(_OTHER_SENSES)
    ]
    towers = {
        id(parameter)
        for module in model.modules()
        if any(getattr(module, "config", text) is other for other in others if other)
        for parameter in module.parameters()
    }
    if text is not config:  # projectors have no config of their own
        parts = model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()
        language = {id(parameter) for part in parts if part for parameter in part.parameters()}
        towers = {id(parameter) for parameter in model.parameters()} - language
    named = model.named_parameters(remove_duplicate=False)
    return {name for name, parameter in named if id(parameter) in towers}


def decoder_layers(model: Any) -> dict[str, Any]:
    """The language model's layers, by name."""
    towers = tower_parameters(model)

    def is_text(name: str, module: Any) -> bool:
        return any(key not in towers for key, _ in module.named_parameters(name))

    layers: dict[str, Any] = {}
    for name, module in model.named_modules():
        is_inner = any(name.startswith(f"{outer}.") for outer in layers)
        if (
            isinstance(module, GradientCheckpointingLayer)
            and not is_inner
            and is_text(name, module)
        ):
            layers[name] = module
    if layers:
        return layers
    lists = [
        {f"{name}.{key}": child for key, child in module.named_children()}
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and is_text(name, module)
    ]
    return max(lists, key=lambda each: sum(len(list(m.modules())) for m in each.values()))


def can_checkpoint(model: Any) -> bool:
    layers = decoder_layers(model).values()
    return bool(model.supports_gradient_checkpointing) and all(
        isinstance(layer, GradientCheckpointingLayer) for layer in layers
    )


def inside_peft(model: Any) -> Any:
    """The transformers model itself, with any adapters still in its layers."""
    return model.get_base_model() if hasattr(model, "peft_config") else model

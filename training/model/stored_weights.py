"""Which quantised checkpoints can be trained, going by config.json. Needs no torch."""

from collections.abc import Mapping
from typing import Any

from zerolab.training.errors import UntrainableError


def quantization_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Empty for plain weights. Raises unless the loader can widen them to the run's precision."""
    text = config.get("text_config")
    given = config.get("quantization_config") or (
        isinstance(text, dict) and text.get("quantization_config")
    )
    if not given:
        return {}
    given = given if isinstance(given, dict) else {}
    method = given.get("quant_method") or given.get("quant_algo")
    if method == "mxfp4" and config.get("model_type") == "gpt_oss":
        return given
    if method == "fp8" and given.get("weight_block_size") and not config.get("expert_dtype"):
        return given
    if method == "bitsandbytes" or given.get("load_in_4bit") or given.get("load_in_8bit"):
        return given | {"quant_method": "bitsandbytes"}
    kind = " ".join(dict.fromkeys(map(str, filter(None, (method, given.get("quant_algo"))))))
    raise UntrainableError(
        f"its weights are quantised for inference ({kind or 'by an unnamed method'})",
        "use the model that it was made from, which its model card names as base_model, with "
        "`lora` and `quantization: nf4`",
    )

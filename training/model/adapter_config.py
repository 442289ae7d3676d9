"""What a PEFT adapter's config says, in the words of a run. Needs no torch."""

import json
from typing import Any

from pydantic import ValidationError

from zerolab.training.contract.settings import Lora
from zerolab.training.errors import BadValueError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_FILES = CONFIG_FILE, WEIGHTS_FILE
_KEYS = {"rank": "r", "alpha": "lora_alpha", "dora": "use_dora", "rslora": "use_rslora"}
_UNSUPPORTED = (
    *("modules_to_save", "rank_pattern", "alpha_pattern", "target_parameters", "lora_bias"),
    *("layer_replication", "alora_invocation_tokens"),
)
_MERGE = "merge it into its base with PEFT's merge_and_unload, and name that as the model"


def adapter_settings(config_text: bytes) -> dict[str, Any]:
    """The keys of `lora` that it fixes. Raises BadValueError for one that cannot go on."""
    try:
        config = dict(json.loads(config_text))
        found = {key: config[theirs] for key, theirs in _KEYS.items() if config.get(theirs)}
        lora = Lora.model_validate(found)
    except (ValueError, TypeError, ValidationError):
        raise BadValueError(f"its {CONFIG_FILE} is not PEFT's", "copy the adapter afresh") from None
    if config.get("peft_type") != "LORA":
        raise BadValueError(f"its peft_type is {config.get('peft_type')}, not LORA", _MERGE)
    extras = [key for key in _UNSUPPORTED if config.get(key)]
    if extras := extras + ["bias"] * (config.get("bias", "none") != "none"):
        raise BadValueError(f"it has {extras[0]}, which zerolab does not train", _MERGE)
    return {key: getattr(lora, key) for key in _KEYS} | {"alpha": lora.effective_alpha}


def require_settings(lora: Lora, settings: dict[str, Any]) -> None:
    own = {key: getattr(lora, key) for key in settings} | {"alpha": lora.effective_alpha}
    if others := {key: value for key, value in settings.items() if own[key] != value}:
        keys = [f"lora.{key}: {json.dumps(value)}" for key, value in others.items()]
        raise BadValueError("it has other settings than the run", f"set {' and '.join(keys)}")

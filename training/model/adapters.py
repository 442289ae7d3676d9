"""Puts LoRA adapters on a model's linear layers."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from zerolab.training.contract.settings import Lora
from zerolab.training.errors import RunError


def with_adapters(model: Any, lora: Lora, base_name: str) -> Any:
    import peft  # takes seconds

    # By name, since PEFT's "all-linear" can take in fused experts, which are not linear layers.
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | Conv1D)
        and layer is not model.get_output_embeddings()
    }
    if lora.target_modules:
        layers = _targeted(layers, lora.target_modules, base_name)
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.effective_alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    # PEFT would keep adapters in fp32; DeepSpeed wants one type, and has fp32 copies of its own.
    adapted = peft.get_peft_model(model, settings, autocast_adapter_dtype=False)
    settings.base_model_name_or_path = base_name
    return adapted


def _targeted(layers: dict[str, Any], targets: list[str], base_name: str) -> dict[str, Any]:
    """PEFT passes over a name that matches nothing, as long as another one does."""
    found = {target: [n for n in layers if f".{n}".endswith(f".{target}")] for target in targets}
    if unknown := [target for target, names in found.items() if not names]:
        known = sorted({name.rpartition(".")[2] for name in layers})
        raise RunError(
            f"lora.target_modules: {base_name} has no layer {', '.join(unknown)} that takes an "
            f"adapter; choose among {', '.join(known)}"
        )
    return {name: layers[name] for names in found.values() for name in names}

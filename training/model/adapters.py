"""Puts LoRA adapters on the linear layers of a model's language part."""

from collections import Counter
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from zerolab.training.contract.records import ModelSource
from zerolab.training.contract.settings import Lora
from zerolab.training.errors import RunError
from zerolab.training.model.architecture import tower_parameters
from zerolab.training.model.nf4 import Nf4Linear
from zerolab.training.patches.offline_imports import import_bitsandbytes
from zerolab.training.patches.weight_names import garbled_in_adapters

# Mamba's fused kernel reads the weight of `out_proj` directly, so PEFT refuses that layer in these.
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def adaptable_layers(model: Any) -> dict[str, Any]:
    """By name, since PEFT's "all-linear" can take in fused experts, which are not linear layers."""
    head, towers = model.get_output_embeddings(), tower_parameters(model)
    # Two adapters on one weight, as in Zamba 2's shared blocks, could not both be merged into it.
    uses = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))

    def is_plain(name: str, layer: Any) -> bool:
        if layer is head or uses[id(layer.weight)] != 1 or f"{name}.weight" in towers:
            return False
        # A subclass with a forward pass of its own, such as a router, returns other things.
        if type(layer).forward not in (torch.nn.Linear.forward, Conv1D.forward):
            return type(layer).__name__ == "FalconLinear"
        return not (name.endswith(".out_proj") and model.config.model_type in _MAMBAS)

    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, Nf4Linear)
        or (isinstance(layer, torch.nn.Linear | Conv1D) and is_plain(name, layer))
    }
    garbled = garbled_in_adapters(model, layers)
    return {name: layer for name, layer in layers.items() if name not in garbled}


def with_adapters(model: Any, lora: Lora, base: ModelSource) -> Any:
    import peft  # takes seconds

    import_bitsandbytes()
    layers = adaptable_layers(model)
    if lora.target_modules:
        layers = _targeted(layers, lora.target_modules, base.name)
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.effective_alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        use_dora=lora.dora,
        use_rslora=lora.rslora,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    # PEFT would keep adapters in fp32; DeepSpeed wants one type, and has fp32 copies of its own.
    adapted = peft.get_peft_model(model, settings, autocast_adapter_dtype=False)
    settings.base_model_name_or_path, settings.revision = base.name, base.revision
    return adapted


def gather_whole_layers(model: Any) -> None:
    """For DoRA under ZeRO-3. It reads the weights of a layer's parts outside their own passes."""
    from deepspeed.utils import set_z3_leaf_modules
    from peft.tuners.lora import LoraLayer

    layers: list[Any] = [module for module in model.modules() if isinstance(module, LoraLayer)]
    set_z3_leaf_modules(model, list(set(map(type, layers))))
    # DeepSpeed releases such a layer's weights when its input's gradient is done, and at once if
    # the input needs none.
    for layer in layers:
        layer.register_forward_pre_hook(_with_gradient)


def _with_gradient(_layer: object, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(each if each.requires_grad else each.detach().requires_grad_() for each in inputs)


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

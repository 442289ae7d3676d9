"""Loads the model onto the rank's device, sharded under ZeRO-3, and readies it for training."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from transformers import AutoConfig, GenerationConfig
from transformers.integrations import HfDeepSpeedConfig

from zerolab.training.contract.jobs import Train
from zerolab.training.contract.spec import TrainContract
from zerolab.training.contract.vocabulary import UNCHANGED, Vocabulary
from zerolab.training.errors import RunError
from zerolab.training.model import architecture
from zerolab.training.model.adapters import with_adapters
from zerolab.training.model.base_files import base_tensors
from zerolab.training.model.vocabulary import add_tokens, train_new_rows
from zerolab.training.patches import deepspeed_start, private_names, weight_names


def load_model(contract: TrainContract, source: Path, vocabulary: Vocabulary = UNCHANGED) -> Any:
    """`source` is a model's folder, or a config.json for random weights."""
    run, ds_config = contract.run, contract.ds_config
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}
    dtype = next((half[k] for k in half if ds_config.get(k, {}).get("enabled")), torch.float32)
    # transformers holds this by a weak reference. If it is dropped, every rank silently loads the
    # whole model.
    sharding = HfDeepSpeedConfig(ds_config)
    # Under ZeRO-3 it is DeepSpeed that places each parameter.
    device = None if sharding.is_zero3() else torch.device(get_accelerator().current_device_name())
    config = AutoConfig.from_pretrained(source)
    kind = architecture.model_class(config)
    config = architecture.config_for(kind, config)
    for part in config, config.get_text_config():  # the weights are widened as they are read
        vars(part).pop("quantization_config", None)
    if run.model.kind == "config":
        with device or contextlib.nullcontext():
            model = private_names.from_config(kind, config, dtype)
    else:
        with deepspeed_start.sparing_loaded_layers(), weight_names.converting_whole():
            model = _pretrained(kind, config, source, dtype, device)
    if sharding.is_zero3() and not all(hasattr(p, "ds_tensor") for p in model.parameters()):
        raise RunError("transformers did not load this model sharded; use zero: {stage: 2}")
    for name in architecture.tower_parameters(model):
        model.get_parameter(name).requires_grad_(False)
    add_tokens(model, vocabulary)
    if run.gradient_checkpointing:
        _checkpoint_layers(model, run)
    if run.lora:
        torch.manual_seed(run.seed)  # the same adapters, whatever loading has drawn
        model = with_adapters(model, run.lora, run.model)
        train_new_rows(model, vocabulary)
    return model.train()


def _pretrained(
    kind: Any, config: Any, folder: Path, dtype: torch.dtype, device: torch.device | None
) -> Any:
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # one tensor at a time
    stored = base_tensors(folder)
    tensors: dict[str, torch.Tensor] = dict(stored)
    if device is None and torch.distributed.get_rank() > 0:  # rank 0 reads, and sends to the others
        tensors = {
            name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            for name, tensor in stored.items()
        }
    # By default transformers fetches kernels from the hub, which nothing here has checked.
    model, report = kind.from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, device_map=device,
        use_kernels=False, output_loading_info=True,
    )  # fmt: skip
    weight_names.forget_unused_conversions(model)
    parameters = dict(model.named_parameters()).keys() - architecture.tower_parameters(model)
    missing = sorted(parameters & set(report["missing_keys"]))
    if missing and device is None:
        missing = weight_names.load_passed_over(model, stored, missing)
    if missing:
        raise RunError(
            f"{folder} lacks {len(missing)} of a {kind.__name__}'s tensors, such as {missing[0]}, "
            "which would be random; use a whole language model, or name its config.json to start "
            "from random weights"
        )
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def _checkpoint_layers(model: Any, run: Train) -> None:
    if not architecture.can_checkpoint(model):
        raise RunError(f"{run.model.name} does not support gradient checkpointing; turn it off")
    # The reentrant kind silently drops the gradients of what layers hand each other beside their
    # output, such as Gemma 4's shared keys and values.
    model.activation_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()  # which only the reentrant kind needs
    layers = list(architecture.decoder_layers(model).values())
    # The last ones are left out: they go backward first, and so make room for the others.
    for layer in layers[run.checkpointed_layers or len(layers) :]:
        layer.gradient_checkpointing = False

"""Loads the model onto the rank's device, sharded under ZeRO-3, and readies it for training."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
)
from transformers.integrations import HfDeepSpeedConfig

from zerolab.training.contract.spec import TrainContract
from zerolab.training.contract.vocabulary import UNCHANGED, Vocabulary
from zerolab.training.errors import RunError
from zerolab.training.model import weights
from zerolab.training.model.adapters import with_adapters
from zerolab.training.model.vocabulary import add_tokens, train_new_rows


def load_model(contract: TrainContract, source: Path, vocabulary: Vocabulary = UNCHANGED) -> Any:
    """`source` is a model's folder, or a config.json for random weights."""
    run, config = contract.run, contract.ds_config
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}
    dtype = next((half[key] for key in half if config.get(key, {}).get("enabled")), torch.float32)
    # transformers holds this by a weak reference. If it is dropped, every rank silently loads the
    # whole model.
    sharding = HfDeepSpeedConfig(config)
    # Under ZeRO-3 it is DeepSpeed that places each parameter.
    device = None if sharding.is_zero3() else torch.device(get_accelerator().current_device_name())
    if run.model.kind == "config":
        with device or contextlib.nullcontext():
            model = AutoModelForCausalLM.from_config(
                AutoConfig.from_pretrained(source), dtype=dtype
            )
    else:
        model = _pretrained(source, dtype, device)
    if sharding.is_zero3() and not all(hasattr(p, "ds_tensor") for p in model.parameters()):
        raise RunError("transformers did not load this model sharded; use zero: {stage: 2}")
    add_tokens(model, vocabulary)
    if run.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise RunError(f"{run.model.name} does not support gradient checkpointing; turn it off")
        # The kind that the planner's memory model was measured with.
        model.activation_checkpointing_enable({"use_reentrant": True})
    if run.lora:
        torch.manual_seed(run.seed)  # the same adapters, whatever loading has drawn
        model = with_adapters(model, run.lora, run.model.name)
        train_new_rows(model, vocabulary)
    return model.train()


def _pretrained(folder: Path, dtype: torch.dtype, device: torch.device | None) -> Any:
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # one tensor at a time
    placement = {"dtype": dtype, "device_map": device}
    shape = AutoConfig.from_pretrained(folder)
    # Under ZeRO-3, rank 0 reads each tensor and sends it to the others.
    tensors = weights.unread(folder, device is None and torch.distributed.get_rank() > 0)
    kind = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(shape), None)
    # .bin files, and quantised or multimodal models, take transformers' own way.
    if not (tensors and kind) or shape.sub_configs or hasattr(shape, "quantization_config"):
        return AutoModelForCausalLM.from_pretrained(folder, **placement)
    model = kind.from_pretrained(None, config=shape, state_dict=tensors, **placement)
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model

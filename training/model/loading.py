"""Loads the model onto the rank's device, sharded under ZeRO-3, and readies it for training."""

import contextlib
import copy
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
from zerolab.training.model.adapters import gather_whole_layers, with_adapters
from zerolab.training.model.base_files import base_tensors
from zerolab.training.model.earlier_adapter import EarlierAdapter
from zerolab.training.model.quantizing import Quantizer, random_weights
from zerolab.training.model.vocabulary import add_tokens, train_new_rows
from zerolab.training.patches import deepspeed_start, private_names, weight_names
from zerolab.training.patches.tensor_by_tensor import after_each_tensor


def load_model(contract: TrainContract, source: Path, vocabulary: Vocabulary = UNCHANGED) -> Any:
    """`source` is a model's folder, or a config.json for random weights."""
    run, ds_config = contract.run, contract.ds_config
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}
    dtype = next((half[k] for k in half if ds_config.get(k, {}).get("enabled")), torch.float32)
    config = AutoConfig.from_pretrained(source)
    kind = architecture.model_class(config)
    config = architecture.config_for(kind, config)
    for part in config, config.get_text_config():  # the weights are widened as they are read
        vars(part).pop("quantization_config", None)
    is_sharded = (ds_config.get("zero_optimization") or {}).get("stage") == 3
    device = torch.device(get_accelerator().current_device_name())
    if run.quantization:
        model = _quantized(kind, config, source, dtype, device, ds_config if is_sharded else None)
    # transformers holds this by a weak reference. If it is dropped, every rank silently loads the
    # whole model.
    _sharding = HfDeepSpeedConfig(ds_config)
    if not run.quantization:
        # Under ZeRO-3 it is DeepSpeed that places each parameter.
        model = _plain(kind, config, source, dtype, None if is_sharded else device)
    if is_sharded and not all(hasattr(p, "ds_tensor") for p in model.parameters()):
        raise RunError("transformers did not load this model sharded; use zero: {stage: 2}")
    for name in architecture.tower_parameters(model):
        model.get_parameter(name).requires_grad_(False)
    add_tokens(model, vocabulary)
    if run.gradient_checkpointing:
        _checkpoint_layers(model, run)
    if run.lora:
        torch.manual_seed(run.seed)  # the same adapters, whatever loading has drawn
        earlier = EarlierAdapter(contract.submission) if run.lora.adapter else None
        lora = earlier.settings(run.lora, model) if earlier else run.lora
        model = with_adapters(model, lora, run.model)
        train_new_rows(model, vocabulary, earlier.tokens if earlier else ())
        if earlier:
            earlier.load_into(model)
        if lora.dora and is_sharded:
            gather_whole_layers(model)
    return model.train()


def _plain(
    kind: Any, config: Any, source: Path, dtype: torch.dtype, device: torch.device | None
) -> Any:
    if not source.is_dir():
        with device or contextlib.nullcontext():
            return private_names.from_config(kind, config, dtype)
    stored = base_tensors(source)
    tensors: dict[str, torch.Tensor] = dict(stored)
    if device is None and torch.distributed.get_rank() > 0:  # rank 0 reads, and sends to the others
        tensors = {
            name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            for name, tensor in stored.items()
        }
    with weight_names.converting_whole():
        model, missing = _pretrained(kind, config, tensors, dtype, device)
    if missing and device is None:
        missing = weight_names.load_passed_over(model, stored, missing)
    return _completed(model, source, missing)


def _quantized(
    kind: Any,
    config: Any,
    source: Path,
    dtype: torch.dtype,
    device: torch.device,
    zero3: dict[str, Any] | None,
) -> Any:
    if source.is_dir():
        stored = base_tensors(source)
    else:
        with torch.device("meta"):
            stored = random_weights(private_names.from_config(kind, copy.deepcopy(config), dtype))
    quantizer = Quantizer(stored, device, zero3)
    # To the host: for a GPU, transformers would first reserve room for the whole 16-bit model.
    with after_each_tensor(quantizer):
        model, missing = _pretrained(kind, config, dict(stored), dtype, None)
    quantizer.finish(model)
    return _completed(model, source, missing) if source.is_dir() else model


def _pretrained(
    kind: Any, config: Any, tensors: dict[str, Any], dtype: torch.dtype, device: torch.device | None
) -> tuple[Any, list[str]]:
    """Also returns the language model's parameters that were not among `tensors`."""
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # one tensor at a time
    with deepspeed_start.sparing_loaded_layers():
        # By default transformers fetches kernels from the hub, which nothing here has checked.
        model, report = kind.from_pretrained(
            None, config=config, state_dict=tensors, dtype=dtype, device_map=device,
            use_kernels=False, output_loading_info=True,
        )  # fmt: skip
    weight_names.forget_unused_conversions(model)
    parameters = dict(model.named_parameters()).keys() - architecture.tower_parameters(model)
    return model, sorted(parameters & set(report["missing_keys"]))


def _completed(model: Any, folder: Path, missing: list[str]) -> Any:
    if missing:
        raise RunError(
            f"{folder} lacks {len(missing)} of a {type(model).__name__}'s tensors, such as "
            f"{missing[0]}, which would be random; use a whole language model, or name its "
            "config.json to start from random weights"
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

"""Loads the model, sharded under ZeRO-3, and exports it whole."""

import shutil
from pathlib import Path
from typing import Any

import deepspeed
import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations import HfDeepSpeedConfig

from zerolab.training.contract import Contract, RunError


def load_model(contract: Contract, source: Path) -> Any:
    """`source` is a model's folder, or a config.json for random weights."""
    config = contract.ds_config
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}
    dtype = next((half[key] for key in half if config[key]["enabled"]), torch.float32)
    # transformers holds this by a weak reference. If it is dropped, every rank silently loads the
    # whole model.
    sharding = HfDeepSpeedConfig(config)
    model: Any
    if contract.run.model.kind == "config":
        shape = AutoConfig.from_pretrained(source)
        model = AutoModelForCausalLM.from_config(shape, dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    if sharding.is_zero3() and not all(hasattr(p, "ds_tensor") for p in model.parameters()):
        raise RunError("transformers did not load this model sharded; use zero: {stage: 2}")
    return model.train()


def export_model(model: Any, tokenizer_folder: Path, folder: Path) -> None:
    """Every rank must call this. `folder` appears only when it is whole."""
    first = torch.distributed.get_rank() == 0
    weights, gathered = {}, {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in gathered:  # tied weights stay one tensor
            # Under ZeRO-3 a parameter is empty outside this block, and would be saved so.
            with deepspeed.zero.GatheredParameters([tensor]):
                gathered[id(tensor)] = tensor.detach().to("cpu", copy=True) if first else None
        weights[name] = gathered[id(tensor)]
    if not first:
        return
    draft = folder.with_name(f".partial-{folder.name}")
    for old in draft, folder:
        shutil.rmtree(old, ignore_errors=True)
    model.save_pretrained(draft, state_dict=weights)
    AutoTokenizer.from_pretrained(tokenizer_folder).save_pretrained(draft)
    _check_export(model, draft)
    draft.rename(folder)


def _check_export(model: Any, folder: Path) -> None:
    expected = sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters())
    found = 0
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as saved:
            names = saved.keys()
            found += sum(torch.Size(saved.get_slice(name).get_shape()).numel() for name in names)
    if found < expected:
        raise RunError(f"the export in {folder} holds {found} of the model's {expected} parameters")

"""Writes the trained model, and a LoRA run's adapter. Every rank must call these."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import deepspeed
import torch
from transformers import AutoConfig, AutoTokenizer

from zerolab.training.errors import RunError
from zerolab.training.model import weights

Finish = Callable[[Path], None]
"""Adds to an export's folder, before that appears under its name."""


def export_model(
    model: Any, tokenizer_folder: Path, folder: Path, finish: Finish | None = None
) -> None:
    """A plain transformers model, with any adapters merged into its weights."""
    plain = model.get_base_model() if hasattr(model, "peft_config") else model
    adapted = {
        f"{name}.weight": layer for name, layer in plain.named_modules() if hasattr(layer, "lora_A")
    }
    unique: dict[int, tuple[str, torch.Tensor]] = {}  # tied weights stay one tensor
    for name, tensor in plain.state_dict(keep_vars=True).items():
        if ".lora_" not in name:
            unique.setdefault(id(tensor), (name.replace(".base_layer.", "."), tensor))
    tensors = dict(unique.values())

    def whole(name: str) -> torch.Tensor | None:
        weight = _gathered(tensors[name])
        return _sound(name, _merged(weight, adapted[name]) if name in adapted else weight)

    with _draft_of(folder, sum(map(weights.elements, tensors.values())), finish) as draft:
        weights.write(plain, tensors, whole, draft)
        if _first():
            plain.config.dtype = plain.dtype
            plain.config.architectures = [type(plain).__name__]
            plain.config.save_pretrained(draft)
            plain.generation_config.save_pretrained(draft)
            AutoConfig.from_pretrained(draft)
            _copy_tokenizer(tokenizer_folder, draft)


def export_adapter(
    model: Any, folder: Path, tokenizer_folder: Path | None = None, finish: Finish | None = None
) -> None:
    """In PEFT's format."""
    import peft

    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    with _draft_of(folder, sum(map(weights.elements, trained.values())), finish) as draft:
        gathered = {name: _sound(name, _gathered(parameter)) for name, parameter in trained.items()}
        if _first():
            # Left to decide, PEFT asks the hub whether the vocabulary has changed.
            model.save_pretrained(draft, state_dict=gathered, save_embedding_layers=False)
            peft.PeftConfig.from_pretrained(str(draft))
            if tokenizer_folder:
                _copy_tokenizer(tokenizer_folder, draft)


def _copy_tokenizer(source: Path, draft: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.save_pretrained(draft)
    if AutoTokenizer.from_pretrained(draft).get_vocab() != tokenizer.get_vocab():
        raise RunError(f"the tokenizer in {draft} does not load as it was saved; use {source}'s")


def _sound(name: str, tensor: torch.Tensor | None) -> torch.Tensor | None:
    """No loss has been taken with the last step's weights."""
    if tensor is not None and tensor.numel() and tensor.max().isnan():
        raise RunError(f"{name} has become nan, so nothing is exported; lower learning_rate")
    return tensor


def _first() -> bool:
    return torch.distributed.get_rank() == 0


def _gathered(tensor: torch.Tensor) -> torch.Tensor | None:
    # Under ZeRO-3 a parameter is empty outside this block.
    with deepspeed.zero.GatheredParameters([tensor]):
        return tensor.detach().to("cpu", copy=True) if _first() else None


def _merged(weight: torch.Tensor | None, layer: Any) -> torch.Tensor | None:
    down, up = (_gathered(half["default"].weight) for half in (layer.lora_A, layer.lora_B))
    if weight is None or down is None or up is None:
        return None
    if layer.fan_in_fan_out:  # GPT-2's Conv1D keeps its matrix transposed
        down, up = up.T, down.T
    # Summed in fp32, so that 16-bit weights are rounded once.
    summed = weight.float().addmm_(up.float(), down.float(), alpha=layer.scaling["default"])
    return summed.to(weight.dtype)


@contextlib.contextmanager
def _draft_of(folder: Path, parameters: int, finish: Finish | None) -> Iterator[Path]:
    """`folder` appears only when it is whole."""
    draft = folder.with_name(f".partial-{folder.name}")
    if _first():
        for old in draft, folder:
            shutil.rmtree(old, ignore_errors=True)
        draft.mkdir(parents=True)
    yield draft
    if _first():
        weights.check(draft, parameters)
        if finish:
            finish(draft)
        draft.rename(folder)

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
from zerolab.training.model.architecture import inside_peft, model_class
from zerolab.training.model.base_files import base_tensors
from zerolab.training.model.nf4 import Nf4Linear

Finish = Callable[[Path], None]
"""Adds to an export's folder, before that appears under its name."""


def export_model(model: Any, source: Path, folder: Path, finish: Finish) -> None:
    """A plain transformers model, with any adapters merged into its weights.

    `source` is the base's folder, or a config.json if its weights were random.
    """
    plain = inside_peft(model)
    adapted = {
        f"{name}.weight": layer for name, layer in plain.named_modules() if hasattr(layer, "lora_A")
    }
    layout = weights.Layout(plain, base_tensors(source) if source.is_dir() else {})

    def whole(name: str) -> torch.Tensor | None:
        if name in layout.quantized:
            weight = _unquantized(layout.quantized[name], layout.in_base(name))
        else:
            weight = _gathered(layout.trained[name])
        return _require_no_nan(name, _merged(weight, adapted[name]) if name in adapted else weight)

    with _draft_of(folder, finish) as draft:
        layout.write(whole, draft)
        if _first():
            weights.check(draft, sum(map(weights.elements, layout.trained.values())), layout.shapes)
            for config in plain.config, plain.config.get_text_config():
                config.dtype = plain.get_input_embeddings().weight.dtype
            plain.config.architectures = [type(plain).__name__]
            plain.config.save_pretrained(draft)
            if plain.can_generate():
                plain.generation_config.save_pretrained(draft)
            if model_class(AutoConfig.from_pretrained(draft)) is not type(plain):
                raise RunError(f"the export in {draft} does not load as a {type(plain).__name__}")
            _copy_tokenizer(_folder_of(source), draft)
            _copy_processor(_folder_of(source), draft)


def export_adapter(model: Any, source: Path, folder: Path, finish: Finish) -> None:
    """In PEFT's format."""
    import peft

    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    with _draft_of(folder, finish) as draft:
        gathered = {name: _require_no_nan(name, _gathered(p)) for name, p in trained.items()}
        if _first():
            # Left to decide, PEFT asks the hub whether the vocabulary has changed.
            model.save_pretrained(draft, state_dict=gathered, save_embedding_layers=False)
            weights.check(draft, sum(map(weights.elements, trained.values())))
            peft.PeftConfig.from_pretrained(str(draft))
            _copy_tokenizer(_folder_of(source), draft)
            _copy_processor(_folder_of(source), draft)


def _folder_of(source: Path) -> Path:
    return source if source.is_dir() else source.parent


def _copy_processor(source: Path, draft: Path) -> None:
    """What prepares a multimodal model's images and sound."""
    files = list(source.glob("*processor*.json"))
    if not (draft / "chat_template.jinja").exists():  # or this older form would take its place
        files += source.glob("chat_template.json")
    for file in files:
        shutil.copyfile(file, draft / file.name)


def _copy_tokenizer(source: Path, draft: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.save_pretrained(draft)
    if AutoTokenizer.from_pretrained(draft).get_vocab() != tokenizer.get_vocab():
        raise RunError(f"the tokenizer in {draft} does not load as it was saved; use {source}'s")


def _require_no_nan(name: str, tensor: torch.Tensor | None) -> torch.Tensor | None:
    """The last update never ran forward, so check it before the export."""
    if tensor is not None and tensor.numel() and tensor.max().isnan():
        raise RunError(f"{name} has become nan, so nothing is exported; lower learning_rate")
    return tensor


def _first() -> bool:
    return torch.distributed.get_rank() == 0


def _gathered(tensor: torch.Tensor) -> torch.Tensor | None:
    # Under ZeRO-3 a parameter is empty outside this block.
    with deepspeed.zero.GatheredParameters([tensor]):
        return tensor.detach().to("cpu", copy=True) if _first() else None


def _unquantized(layer: Nf4Linear, original: torch.Tensor | None) -> torch.Tensor | None:
    """Adapters are merged into the weights that the 4-bit ones were made from, if those exist."""
    if original is not None:
        return original.to(layer.like.dtype, copy=True) if _first() else None
    with deepspeed.zero.GatheredParameters([layer.packed]):
        weight = layer.dequantized().cpu()
    return (weight.T if layer.is_transposed else weight) if _first() else None


def _merged(weight: torch.Tensor | None, layer: Any) -> torch.Tensor | None:
    down, up = (_gathered(half["default"].weight) for half in (layer.lora_A, layer.lora_B))
    magnitudes = [_gathered(dora.weight) for dora in layer.lora_magnitude_vector.values()]
    if weight is None or down is None or up is None:
        return None
    # GPT-2's Conv1D keeps its matrix transposed.
    is_transposed = layer.fan_in_fan_out or getattr(layer.base_layer, "is_transposed", False)
    # Summed in fp32, so that 16-bit weights are rounded once.
    summed = weight.float()
    by_output = summed.T if is_transposed else summed
    by_output.addmm_(up.float(), down.float(), alpha=layer.scaling["default"])
    for magnitude in magnitudes:
        assert magnitude is not None
        by_output.mul_((magnitude.float() / by_output.norm(dim=1))[:, None])
    return summed.to(weight.dtype)


@contextlib.contextmanager
def _draft_of(folder: Path, finish: Finish) -> Iterator[Path]:
    """`folder` appears only when it is whole."""
    draft = folder.with_name(f".partial-{folder.name}")
    if _first():
        for old in draft, folder:
            shutil.rmtree(old, ignore_errors=True)
        draft.mkdir(parents=True)
    yield draft
    if _first():
        finish(draft)
        draft.rename(folder)

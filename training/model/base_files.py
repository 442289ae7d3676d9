"""The tensors of a model's folder, each read only when it is used, and widened if quantised."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.modeling_utils import load_state_dict

from zerolab.training.errors import RunError
from zerolab.training.model.nf4 import bnb
from zerolab.training.model.stored_weights import quantization_of
from zerolab.training.patches.lazy_tensors import OnDisk

Tensors = dict[str, OnDisk]

# These formats are made from bf16 weights.
_WIDE = torch.bfloat16
# bitsandbytes stores their matrices as those of linear layers.
_CONV1D_FAMILIES = ("gpt2", "openai-gpt")
_STATE = ".quant_state.bitsandbytes__"


class FourBit(OnDisk):
    packed: Callable[[], tuple[torch.Tensor, Any]]
    """Reads it as it is stored, with bitsandbytes' state for it."""


def base_tensors(folder: Path) -> Tensors:
    """Takes no memory. transformers would map the files, and keep every page that it has read."""
    tensors: Tensors = {}
    for file in _files(folder):
        if file.suffix == ".safetensors":
            read = safe_open(file, "pt", backend="pread").get_tensor
        else:
            read = load_state_dict(file).__getitem__
        for name, like in load_state_dict(file, map_location="meta").items():
            tensors[name] = OnDisk(like, functools.partial(read, name))
    quantization = quantization_of(config := json.loads((folder / "config.json").read_bytes()))
    if quantization.get("quant_method") == "mxfp4":
        _widen_mxfp4(tensors)
    elif quantization.get("quant_method") == "bitsandbytes":
        _widen_bitsandbytes(tensors, is_transposed=config.get("model_type") in _CONV1D_FAMILIES)
    elif quantization:
        _widen_fp8(tensors, *quantization["weight_block_size"])
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.itemsize == 1:
            raise RunError(f"{name} in {folder} has 8 bits and no scales; use the original model")
    return tensors


def _files(folder: Path) -> list[Path]:
    for name in "model.safetensors", "pytorch_model.bin":
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            names = set(json.loads(index.read_bytes())["weight_map"].values())
            return [folder / each for each in sorted(names)]
    raise RunError(f"{folder} has no weights; name its config.json to start from random ones")


def _lazily(shape: Any, function: Any, *inputs: OnDisk) -> OnDisk:
    like = torch.empty(shape, dtype=_WIDE, device="meta")
    return OnDisk(like, lambda: function(*(tensor.read() for tensor in inputs)))


def _widen_bitsandbytes(tensors: Tensors, is_transposed: bool) -> None:
    def oriented(matrix: torch.Tensor) -> torch.Tensor:
        return (matrix.T if is_transposed else matrix).to(_WIDE).contiguous()

    def four_bit(weight: OnDisk, parts: Tensors) -> FourBit:
        def packed() -> tuple[torch.Tensor, Any]:
            stored = {key: part.read() for key, part in parts.items()}
            return weight.read(), bnb().QuantState.from_dict(stored, weight.device)

        [described] = (part for key, part in parts.items() if _STATE in key)
        shape = json.loads(bytes(described.read().tolist()))["shape"]
        like = oriented(torch.empty(shape, device="meta"))
        tensor = FourBit(like, lambda: oriented(bnb().dequantize_4bit(*packed())))
        tensor.packed = packed
        return tensor

    def from_8_bits(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return oriented(weight * scales[:, None] / 127)

    for name in [key.partition(_STATE)[0] for key in tensors if _STATE in key]:
        parts = {key: tensors.pop(key) for key in list(tensors) if key.startswith(f"{name}.")}
        tensors[name] = four_bit(tensors[name], parts)
    for layer in [key.removesuffix(".SCB") for key in tensors if key.endswith(".SCB")]:
        tensors.pop(f"{layer}.weight_format", None)
        weight, scales = tensors[f"{layer}.weight"], tensors.pop(f"{layer}.SCB")
        shape = weight.shape[:: -1 if is_transposed else 1]
        tensors[f"{layer}.weight"] = _lazily(shape, from_8_bits, weight, scales)


def _widen_mxfp4(tensors: Tensors) -> None:
    """Two weights share a byte, and 32 a scale. Each expert's matrix is stored transposed."""
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        experts, outputs, groups, group_bytes = blocks.shape
        widen = functools.partial(convert_moe_packed_tensors, dtype=_WIDE, rows_per_chunk=2**20)
        tensors[name] = _lazily((experts, groups * group_bytes * 2, outputs), widen, blocks, scales)


def _widen_fp8(tensors: Tensors, block_rows: int, block_columns: int) -> None:
    """transformers' own function refuses a matrix whose last block is partial, as DeepSeek has."""

    def widen(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        if scales.dtype == torch.uint8:  # exponents alone
            scales = scales.view(torch.float8_e8m0fnu)
        factors = scales.float().repeat_interleave(block_rows, -2)
        factors = factors.repeat_interleave(block_columns, -1)
        return weight.float().mul_(factors[..., : weight.size(-2), : weight.size(-1)]).to(_WIDE)

    for key in [name for name in tensors if name.endswith("_scale_inv")]:
        weight = tensors[name := key.removesuffix("_scale_inv")]
        tensors[name] = _lazily(weight.shape, widen, weight, tensors.pop(key))

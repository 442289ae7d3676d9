"""Reads and writes a model's safetensors files a piece at a time."""

import itertools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import load_state_dict

from zerolab.training.errors import RunError
from zerolab.training.patches.lazy_tensors import OnDisk, return_freed_memory

SHARD_BYTES = 512 * 2**20
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def unread(folder: Path, shapes_only: bool) -> dict[str, torch.Tensor]:
    """A state dict that takes no memory. Empty if the folder has no safetensors.

    transformers would map the files, and every page would stay resident until the last is loaded.
    """
    names = []
    if (folder / _SINGLE).exists():
        names = [_SINGLE]
    elif (folder / _INDEX).exists():
        names = sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
    weights = {}
    for file in (folder / name for name in names):
        opened = safe_open(file, "pt", backend="pread")
        for name, like in load_state_dict(file, map_location="meta").items():
            weights[name] = like if shapes_only else OnDisk(like, opened, name)
    return weights


def write(
    model: Any,
    tensors: dict[str, torch.Tensor],
    whole: Callable[[str], torch.Tensor | None],
    folder: Path,
) -> None:
    """Every rank must call this. `whole` gives a tensor on the host, and None but on rank 0.

    `save_pretrained` would need all of them at once.
    """
    shards = _shards(tensors)
    places: dict[str, str] = {}
    size_bytes = 0
    for number, names in enumerate(shards, 1):
        return_freed_memory()
        shard = {name: value for name in names if (value := whole(name)) is not None}
        if not shard:
            continue
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else _SINGLE
        # transformers fuses experts as it loads; other programs expect the published layout.
        shard = {k: v.contiguous() for k, v in revert_weight_conversion(model, shard).items()}
        save_file(shard, folder / file, {"format": "pt"})
        places |= dict.fromkeys(shard, file)
        size_bytes += sum(value.nbytes for value in shard.values())
        del shard, value
    if places and shards[1:]:
        index = {"metadata": {"total_size": size_bytes}, "weight_map": places}
        (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _shards(tensors: dict[str, torch.Tensor]) -> list[list[str]]:
    shards: list[list[str]] = []
    room_bytes = -1
    # A layer's attention or MLP stays together, since the published layout may join its matrices.
    for _, group in itertools.groupby(tensors, key=lambda name: name.split(".")[:-2]):
        names = list(group)
        size_bytes = sum(elements(tensors[name]) * tensors[name].itemsize for name in names)
        if size_bytes > room_bytes:
            shards.append([])
            room_bytes = SHARD_BYTES
        shards[-1] += names
        room_bytes -= size_bytes
    return shards


def elements(tensor: torch.Tensor) -> int:
    """Of the whole tensor, even if ZeRO-3 has partitioned it."""
    return int(getattr(tensor, "ds_numel", tensor.numel()))


def check(folder: Path, expected: int) -> None:
    """Reopens an export, since a partitioned parameter is saved as an empty one without error."""
    found = 0
    for file in folder.glob("*.safetensors"):
        try:
            with safe_open(file, "pt") as saved:
                names = saved.keys()
                found += sum(math.prod(saved.get_slice(name).get_shape()) for name in names)
        except SafetensorError as error:
            raise RunError(
                f"the export {file} cannot be read back ({error}); check the disk"
            ) from None
    if found < expected:
        raise RunError(f"the export in {folder} holds {found} of its {expected} parameters")

"""Writes a model's safetensors files a piece at a time, under the names that its base has."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from zerolab.training.errors import RunError
from zerolab.training.model.architecture import tower_parameters
from zerolab.training.model.base_files import Tensors
from zerolab.training.model.nf4 import Nf4Linear
from zerolab.training.patches.heap import return_freed_memory
from zerolab.training.patches.weight_names import WithWholeShapes, converted, loaded_as

SHARD_BYTES = 512 * 2**20
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"

Shapes = dict[str, Sequence[int]]


class Layout:
    """Where each tensor of an export comes from: the trained model, or the base's own files."""

    def __init__(self, model: Any, base: Tensors) -> None:
        """`base` is empty for a model that began with random weights."""
        self._model, self._base = model, base
        towers = tower_parameters(model) if base else set()
        self.quantized = {
            f"{name.removesuffix('.base_layer')}.weight": layer
            for name, layer in model.named_modules()
            if isinstance(layer, Nf4Linear)
        }
        state = {
            re.sub(r"\.packed$", ".weight", name.replace(".base_layer.", ".")): tensor
            for name, tensor in model.state_dict(keep_vars=True).items()
            if ".lora_" not in name and name not in towers
        }
        state |= {name: layer.like for name, layer in self.quantized.items()}
        first_names: dict[int, str] = {}  # tied weights stay one tensor
        for name, tensor in state.items():
            first_names.setdefault(id(tensor), name)
        self.trained = {name: state[name] for name in first_names.values()}
        self.shapes: Shapes = {name: tensor.shape for name, tensor in base.items()}
        """Of the tensors that the export must have."""
        self._renamed: dict[str, list[str]] = defaultdict(list)
        self._converted: dict[str, list[str]] = defaultdict(list)
        """The other stored tensors of quantised layers, by the module that has those layers."""
        self._untouched, self._state = [], state
        for name, (target, is_renamed) in loaded_as(model, base, state).items():
            if target not in state:  # a tower, or a part that transformers does not load
                self._untouched.append(name)
            elif is_renamed:
                self._renamed[first_names[id(state[target])]].append(name)
                self.shapes[name] = shape_of(state[target])
            elif target in self.quantized:
                self._converted[_parent(target)].append(name)

    def in_base(self, name: str) -> torch.Tensor | None:
        """A quantised layer's weight as the base's files have it, unless they lack it."""
        if stored := self._renamed.get(name):
            return self._base[stored[0]]
        parts = {each: self._base[each].read() for each in self._converted[_parent(name)]}
        return converted(self._model, parts, self._state).get(name) if parts else None

    def write(self, whole: Callable[[str], torch.Tensor | None], folder: Path) -> None:
        """Every rank must call this. `whole` gives a tensor on the host, and None but on rank 0.

        `save_pretrained` would need all of them at once.
        """
        files = _Shards(folder)
        # A layer's attention or MLP stays together, since the base may join its matrices.
        for _, group in itertools.groupby(self.trained, key=_parent):
            sizes = {name: self.trained[name] for name in group}
            files.make_room(sum(elements(tensor) * tensor.itemsize for tensor in sizes.values()))
            tensors = {name: tensor for name in sizes if (tensor := whole(name)) is not None}
            files.shard.update(self._as_in_base(tensors))
            del tensors
        if torch.distributed.get_rank() == 0:
            for name in self._untouched:
                files.make_room(self._base[name].nbytes)
                files.shard[name] = self._base[name].read().clone()
            files.finish()

    def _as_in_base(self, tensors: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        for name in tensors.keys() & self._renamed.keys():
            tensor = tensors.pop(name).contiguous()
            for number, stored in enumerate(self._renamed[name]):
                yield stored, tensor.clone() if number else tensor
        if tensors:  # such as experts, which transformers fuses as it loads them
            for name, tensor in revert_weight_conversion(
                WithWholeShapes(self._model), tensors
            ).items():
                yield name, tensor.contiguous()


def _parent(name: str) -> str:
    return ".".join(name.split(".")[:-2])


class _Shards:
    def __init__(self, folder: Path) -> None:
        self.shard: dict[str, torch.Tensor] = {}
        self._folder, self._total_bytes = folder, 0
        self._written: list[list[str]] = []

    def make_room(self, size_bytes: int) -> None:
        held_bytes = sum(tensor.nbytes for tensor in self.shard.values())
        if self.shard and held_bytes + size_bytes > SHARD_BYTES:
            self._flush()

    def _flush(self) -> None:
        save_file(self.shard, self._folder / str(len(self._written)), {"format": "pt"})
        self._written.append(list(self.shard))
        self._total_bytes += sum(tensor.nbytes for tensor in self.shard.values())
        self.shard.clear()
        return_freed_memory()

    def finish(self) -> None:
        self._flush()
        count = len(self._written)
        places: dict[str, str] = {}
        for number, names in enumerate(self._written):
            file = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else _SINGLE
            (self._folder / str(number)).rename(self._folder / file)
            places |= dict.fromkeys(names, file)
        if count > 1:
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": places}
            (self._folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def shape_of(tensor: torch.Tensor) -> torch.Size:
    """Of the whole tensor, even if ZeRO-3 has partitioned it."""
    return torch.Size(getattr(tensor, "ds_shape", tensor.shape))


def elements(tensor: torch.Tensor) -> int:
    return shape_of(tensor).numel()


def check(folder: Path, parameters: int, shapes: Mapping[str, Sequence[int]] | None = None) -> None:
    """Reopens an export, since a partitioned parameter is saved as an empty one without error."""
    found: Shapes = {}
    for file in folder.glob("*.safetensors"):
        try:
            with safe_open(file, "pt") as saved:
                names = saved.keys()
                found |= {name: saved.get_slice(name).get_shape() for name in names}
        except SafetensorError as error:
            raise RunError(
                f"the export {file} cannot be read back ({error}); check the disk"
            ) from None
    if (count := sum(torch.Size(shape).numel() for shape in found.values())) < parameters:
        raise RunError(f"the export in {folder} holds {count} of its {parameters} parameters")
    for name, shape in (shapes or {}).items():
        if found.get(name) != list(shape):
            has = f"as {found[name]}" if name in found else "not at all"
            raise RunError(
                f"the base has {name} as {list(shape)}, and the export in {folder} {has}"
            )

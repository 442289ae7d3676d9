"""Finds each parameter's weights and optimizer state in a checkpoint, whatever its stage.

The files are mapped, and not read. This knows DeepSpeed's private layout, so it holds for the
pinned release; tests compare with unbroken runs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from zerolab.training.errors import RunError
from zerolab.training.patches.swap_restore import swap_file

WEIGHTS = "fp32"

Flats = dict[str, Any]
"""A partition's fp32 weights, and its optimizer state under the optimizer's own keys."""


@dataclass(frozen=True)
class Piece:
    """Consecutive elements of one parameter, in one rank's flat partition."""

    name: str
    start: int
    count: int
    place: int
    """Where they begin in the partition."""


class SavedState:
    def __init__(self, checkpoint: Path, workers: int) -> None:
        self._checkpoint = checkpoint
        self.general = _mapped(min(checkpoint.glob("*model_states.pt")))
        self.shards = [self._shard(r) for r in range(workers) if self.general["param_shapes"]]
        """Stage 0 has none."""

    def _shard(self, rank: int) -> Any:
        if not (files := list(self._checkpoint.glob(f"*zero_pp_rank_{rank}_*optim_states.pt"))):
            raise RunError(f"{self._checkpoint} lacks the shard of rank {rank}")
        return _mapped(files[0])["optimizer_state_dict"]

    def pieces(self) -> Iterator[tuple[Piece, Flats]]:
        if not self.shards:
            yield from self._whole_parameters()
        shapes = self.general["param_shapes"] or ()
        sizes = [{name: math.prod(shape) for name, shape in group.items()} for group in shapes]
        for rank, shard in enumerate(self.shards):
            if "fp32_flat_groups" in shard:
                yield from self._of_stage_3(rank, sizes)
                continue
            if "zero_stage" not in shard:
                raise fp32_gradients_error()
            for index, weights in enumerate(shard["single_partition_of_fp32_groups"]):
                state = shard["base_optimizer_state"]["state"].get(index, {})
                paddings = shard["param_alignment_paddings"][index]
                size = weights.numel() + shard["group_paddings"][index]
                for piece in joined_pieces(sizes[index], paddings, rank, size):
                    yield piece, {**state, WEIGHTS: weights}

    def _of_stage_3(self, rank: int, sizes: list[dict[str, int]]) -> Iterator[tuple[Piece, Flats]]:
        shard, ranks = self.shards[rank], len(self.shards)
        for index, weights in enumerate(shard["fp32_flat_groups"]):
            flats = {**shard["optimizer_state_dict"]["state"].get(index, {}), WEIGHTS: weights}
            size = sum(math.ceil(each / ranks) for each in sizes[index].values())
            for key, value in flats.items():
                if is_flat(value) and value.numel() < size:  # it was on NVMe
                    name = weights.ds_id if key == WEIGHTS else f"{key}-{weights.ds_id}"
                    file = swap_file(self._checkpoint, rank, name)
                    flats[key] = torch.from_file(str(file), size=size, dtype=weights.dtype)
            for piece in even_pieces(sizes[index], rank, ranks):
                yield piece, flats

    def _whole_parameters(self) -> Iterator[tuple[Piece, Flats]]:
        """The optimizer numbers the trained ones in the model's order, and a tied one once."""
        saved, buffers = self.general["optimizer"], set(self.general["buffer_names"])
        trained: dict[int, tuple[str, torch.Tensor]] = {}
        for name, tensor in self.general["module"].items():
            if name not in buffers:
                trained.setdefault(tensor.data_ptr(), (name, tensor))
        [masters] = saved.get("fp32_groups") or [[tensor for _, tensor in trained.values()]]
        states = saved.get("optimizer_state_dict", saved)["state"]
        for index, ((name, _), master) in enumerate(zip(trained.values(), masters, strict=True)):
            flats = {**states.get(index, {}), WEIGHTS: master}
            flats = {key: each if key == "step" else each.view(-1) for key, each in flats.items()}
            yield Piece(name, 0, master.numel(), 0), flats


def _mapped(file: Path) -> Any:
    return torch.load(file, map_location="cpu", weights_only=False, mmap=True)


def fp32_gradients_error() -> RunError:
    return RunError(
        "stage 1 with data_types.grad_accum_dtype: fp32 resumes only with the workers and the "
        "DeepSpeed settings that it was saved with; put them back"
    )


def is_flat(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def even_pieces(sizes: dict[str, int], rank: int, ranks: int) -> Iterator[Piece]:
    """Stage 3 splits every parameter evenly, and pads the last ranks' parts."""
    place = 0
    for name, size in sizes.items():
        share = math.ceil(size / ranks)
        yield Piece(name, rank * share, max(0, min(share, size - rank * share)), place)
        place += share


def joined_pieces(
    sizes: dict[str, int], paddings: list[int], rank: int, partition_size: int
) -> Iterator[Piece]:
    """Stages 1 and 2 put the parameters end to end, and split that. DeepSpeed's own record of the
    pieces is wrong with round_robin_gradients, which changes their order."""
    offset = -rank * partition_size
    for (name, size), padding in zip(sizes.items(), paddings, strict=True):
        start, end = max(offset, 0), min(offset + size, partition_size)
        if start < end:
            yield Piece(name, start - offset, end - start, start)
        offset += size + padding

"""Restores a checkpoint of stage 1, 2 or 3 on any number of ranks, at any of those stages.

Each rank maps the old shards and copies out the parts that are now its own. DeepSpeed's way, a
universal checkpoint, writes the state twice more, knows only Adam and cannot change the stage.
This reads its private layout, so it holds for the pinned release; tests compare with unbroken runs.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from zerolab.training.errors import RunError

_WEIGHTS = "fp32"

Flats = dict[str, Any]
"""A partition's fp32 weights, and its optimizer state under the optimizer's own keys."""


@dataclass(frozen=True)
class _Piece:
    """Consecutive elements of one parameter, in one rank's flat partition."""

    name: str
    start: int
    count: int
    place: int
    """Where they begin in the partition."""


def load(engine: Any, checkpoint: Path, old_workers: int) -> None:
    """Every rank must call this. At stages 1 and 2, the caller then rebuilds the weights."""
    zero = engine.optimizer
    general = _mapped(min(checkpoint.glob("*model_states.pt")))
    shards = [_shard(checkpoint, rank) for rank in range(old_workers)]
    sharded = engine.zero_optimization_stage() == 3
    if not sharded and not hasattr(zero, "single_partition_of_fp32_groups"):
        raise _fp32_gradients()
    old: dict[str, list[tuple[_Piece, Flats]]] = defaultdict(list)
    for piece, flats in _saved_pieces(shards, general["param_shapes"]):
        old[_in_language_model(piece.name)].append((piece, flats))
    sample = next(iter(old.values()))[0][1]

    if sharded:
        zero.checkpoint_event_prologue()
    states = {}
    for index, (master, pieces) in enumerate(_own_partitions(engine)):
        states[index] = {
            key: torch.zeros_like(master, device="cpu") if _is_flat(value) else _copy(value)
            for key, value in sample.items()
            if key != _WEIGHTS
        }
        for piece in pieces:
            sources = old[_in_language_model(piece.name)]
            _fill(piece, {**states[index], _WEIGHTS: master.data}, sources)
        if sharded:
            zero._reassign_or_swap_out_partitioned_parameters(index)
    if sharded:
        zero._set_fp32_optimizer_param_groups()
    zero.optimizer.load_state_dict({**zero.optimizer.state_dict(), "state": states})
    if sharded:
        zero._clear_fp32_optimizer_param_groups()
        zero.checkpoint_event_epilogue()

    if engine.fp16_enabled() and shards[0]["dynamic_loss_scale"] == zero.dynamic_loss_scale:
        zero.loss_scaler = shards[0]["loss_scaler"]
    for name in "global_steps", "global_samples", "skipped_steps":
        setattr(engine, name, general[name])
    for name, buffer in engine.module.named_buffers():
        if name in general["module"]:
            buffer.copy_(general["module"][name])


def _in_language_model(name: str) -> str:
    """The same for a multimodal class and for its class for text alone."""
    return name.replace("language_model.", "")


def _mapped(file: Path) -> Any:
    return torch.load(file, map_location="cpu", weights_only=False, mmap=True)


def _shard(checkpoint: Path, rank: int) -> Any:
    if not (files := list(checkpoint.glob(f"*zero_pp_rank_{rank}_*optim_states.pt"))):
        raise RunError(f"{checkpoint} lacks the shard of rank {rank}")
    return _mapped(files[0])["optimizer_state_dict"]


def _fp32_gradients() -> RunError:
    return RunError(
        "stage 1 with data_types.grad_accum_dtype: fp32 resumes only with the workers and the "
        "DeepSpeed settings that it was saved with; put them back"
    )


def _is_flat(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def _copy(value: object) -> object:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _even_pieces(sizes: dict[str, int], rank: int, ranks: int) -> Iterator[_Piece]:
    """Stage 3 splits every parameter evenly, and pads the last ranks' parts."""
    place = 0
    for name, size in sizes.items():
        share = math.ceil(size / ranks)
        yield _Piece(name, rank * share, max(0, min(share, size - rank * share)), place)
        place += share


def _joined_pieces(
    sizes: dict[str, int], paddings: list[int], rank: int, partition_size: int
) -> Iterator[_Piece]:
    """Stages 1 and 2 put the parameters end to end, and split that. DeepSpeed's own record of the
    pieces is wrong with round_robin_gradients, which changes their order."""
    offset = -rank * partition_size
    for (name, size), padding in zip(sizes.items(), paddings, strict=True):
        start, end = max(offset, 0), min(offset + size, partition_size)
        if start < end:
            yield _Piece(name, start - offset, end - start, start)
        offset += size + padding


def _saved_pieces(shards: list[Any], shapes: list[Any]) -> Iterator[tuple[_Piece, Flats]]:
    sizes = [{name: math.prod(shape) for name, shape in group.items()} for group in shapes]
    for rank, shard in enumerate(shards):
        if "fp32_flat_groups" in shard:
            for index, weights in enumerate(shard["fp32_flat_groups"]):
                state = shard["optimizer_state_dict"]["state"].get(index, {})
                for piece in _even_pieces(sizes[index], rank, len(shards)):
                    yield piece, {**state, _WEIGHTS: weights}
            continue
        if "zero_stage" not in shard:
            raise _fp32_gradients()
        for index, weights in enumerate(shard["single_partition_of_fp32_groups"]):
            state = shard["base_optimizer_state"]["state"].get(index, {})
            paddings = shard["param_alignment_paddings"][index]
            size = weights.numel() + shard["group_paddings"][index]
            for piece in _joined_pieces(sizes[index], paddings, rank, size):
                yield piece, {**state, _WEIGHTS: weights}


def _own_partitions(engine: Any) -> Iterator[tuple[torch.Tensor, list[_Piece]]]:
    zero, names = engine.optimizer, engine.param_names
    if engine.zero_optimization_stage() == 3:
        for master, group in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
            sizes = {names[parameter]: parameter.ds_numel for parameter in group}
            yield master, list(_even_pieces(sizes, engine.global_rank, engine.world_size))
        return
    for index, master in enumerate(zero.single_partition_of_fp32_groups):
        sizes = {names[p]: p.numel() for p in zero.round_robin_bit16_groups[index]}
        paddings = zero.round_robin_bit16_padding[index]
        yield master, list(_joined_pieces(sizes, paddings, engine.global_rank, master.numel()))


def _fill(piece: _Piece, targets: Flats, sources: list[tuple[_Piece, Flats]]) -> None:
    filled = 0
    for old, flats in sources:
        start = max(piece.start, old.start)
        count = min(piece.start + piece.count, old.start + old.count) - start
        if count <= 0:
            continue
        filled += count
        for key, target in targets.items():
            if _is_flat(target):
                source = flats[key].detach().narrow(0, old.place + start - old.start, count)
                target.narrow(0, piece.place + start - piece.start, count).copy_(source)
    if filled != piece.count:
        raise RunError(f"the checkpoint lacks all or part of {piece.name}; is it of another model?")

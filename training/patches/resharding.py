"""Restores a checkpoint by its parameters' names, so on any number of ranks and at another stage.

Each rank copies out the parts that are now its own. DeepSpeed's way, a universal checkpoint, writes
the state twice more, knows only Adam and cannot change the stage. This uses its private methods.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from zerolab.training.errors import RunError
from zerolab.training.patches.saved_state import (
    WEIGHTS,
    Flats,
    Piece,
    SavedState,
    even_pieces,
    fp32_gradients_error,
    is_flat,
    joined_pieces,
)

_Sources = dict[str, list[tuple[Piece, Flats]]]


def load(engine: Any, checkpoint: Path, old_workers: int) -> None:
    """Every rank must call this. At stages 1 and 2, the caller then rebuilds the weights."""
    saved, zero = SavedState(checkpoint, old_workers), engine.optimizer
    sources: _Sources = defaultdict(list)
    for piece, flats in saved.pieces():
        sources[_in_language_model(piece.name)].append((piece, flats))
    loaders = (_load_whole, _load_joined, _load_joined, _load_sharded)
    loaders[engine.zero_optimization_stage()](engine, sources)

    if engine.fp16_enabled() and not saved.shards:
        scale = {**saved.general["optimizer"], "fp32_groups": []}
        zero.load_state_dict(scale, load_optimizer_states=False)
    elif engine.fp16_enabled() and saved.shards[0]["dynamic_loss_scale"] == zero.dynamic_loss_scale:
        zero.loss_scaler = saved.shards[0]["loss_scaler"]
    for name in "global_steps", "global_samples", "skipped_steps":
        setattr(engine, name, saved.general[name])
    for name, buffer in engine.module.named_buffers():
        if name in saved.general["module"]:
            buffer.copy_(saved.general["module"][name])


def _in_language_model(name: str) -> str:
    """The same for a multimodal class and for its class for text alone."""
    return name.replace("language_model.", "")


def _load_whole(engine: Any, sources: _Sources) -> None:
    optimizer = getattr(engine.optimizer, "optimizer", engine.optimizer)  # wrapped in 16 bits
    trained = (weight for weight in engine.module.parameters() if weight.requires_grad)
    states = []
    for weight, master in zip(trained, optimizer.param_groups[0]["params"], strict=True):
        whole = Piece(engine.param_names[weight], 0, master.numel(), 0)
        states.append(_filled(master, [whole], sources))
        weight.data.copy_(master.data)
    _set_states(optimizer, dict(enumerate(states)))


def _load_joined(engine: Any, sources: _Sources) -> None:
    zero, states = engine.optimizer, {}
    if not hasattr(zero, "single_partition_of_fp32_groups"):
        raise fp32_gradients_error()
    for index, master in enumerate(zero.single_partition_of_fp32_groups):
        sizes = {engine.param_names[p]: p.numel() for p in zero.round_robin_bit16_groups[index]}
        paddings = zero.round_robin_bit16_padding[index]
        pieces = joined_pieces(sizes, paddings, engine.global_rank, master.numel())
        states[index] = _filled(master, list(pieces), sources)
    _set_states(zero.optimizer, states)


def _load_sharded(engine: Any, sources: _Sources) -> None:
    """With NVMe offload, one sub-group is in memory at a time."""
    zero, states, on_nvme = engine.optimizer, {}, {}
    zero.checkpoint_event_prologue()
    for index, (master, pieces) in enumerate(_sub_groups(engine)):
        if is_swapped := zero._swappable_optimizer_subgroup(index):
            zero._prepare_sub_group(index, set())
        state = _filled(master, pieces, sources)
        zero._reassign_or_swap_out_partitioned_parameters(index)
        if is_swapped:
            zero.optimizer.state[master] = on_nvme[master] = state
            zero._release_sub_group(index, set())
        else:
            states[index] = state
    zero._set_fp32_optimizer_param_groups()
    _set_states(zero.optimizer, states)
    zero.optimizer.state.update(on_nvme)
    zero._clear_fp32_optimizer_param_groups()
    zero.checkpoint_event_epilogue()


def _sub_groups(engine: Any) -> Iterator[tuple[torch.Tensor, list[Piece]]]:
    zero = engine.optimizer
    for master, group in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
        sizes = {engine.param_names[parameter]: parameter.ds_numel for parameter in group}
        yield master, list(even_pieces(sizes, engine.global_rank, engine.world_size))


def _set_states(optimizer: Any, states: dict[int, Flats]) -> None:
    optimizer.load_state_dict({**optimizer.state_dict(), "state": states})


def _filled(master: torch.Tensor, pieces: list[Piece], sources: _Sources) -> Flats:
    """Fills `master`, and returns its optimizer state."""
    own = (sources.get(_in_language_model(piece.name), []) for piece in pieces)
    _, sample = next(each[0] for each in (*own, *sources.values()) if each)
    state = {
        key: torch.zeros_like(master, device="cpu") if is_flat(value) else _copy(value)
        for key, value in sample.items()
        if key != WEIGHTS
    }
    targets = {key: state[key] for key in state if is_flat(sample[key])} | {WEIGHTS: master.data}
    for piece in pieces:
        _fill(piece, targets, sources.get(_in_language_model(piece.name), []))
    return state


def _copy(value: object) -> object:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _fill(piece: Piece, targets: Flats, sources: list[tuple[Piece, Flats]]) -> None:
    filled = 0
    for old, flats in sources:
        start = max(piece.start, old.start)
        count = min(piece.start + piece.count, old.start + old.count) - start
        if count <= 0:
            continue
        filled += count
        for key, target in targets.items():
            source = flats[key].detach().narrow(0, old.place + start - old.start, count)
            target.view(-1).narrow(0, piece.place + start - piece.start, count).copy_(source)
    if filled != piece.count:
        raise RunError(f"the checkpoint lacks all or part of {piece.name}; is it of another model?")

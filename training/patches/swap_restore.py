"""Restores a checkpoint of a run with NVMe offload.

DeepSpeed saves all that is needed. But its own load reports success and drops the optimizer's
state, or the weights too, and fails if only the parameters are on NVMe. This uses its private
methods, so it holds for the pinned release; the tests compare with an unbroken run.
"""

from pathlib import Path
from typing import Any

import torch
from deepspeed.runtime.engine import dp_index_to_str


def uses_nvme(engine: Any) -> bool:
    flags = ("swap_optimizer", "params_in_nvme_and_cpu")
    return any(getattr(engine.optimizer, flag, False) for flag in flags)


def swap_file(checkpoint: Path, rank: int, name: str) -> Path:
    return checkpoint / "offloaded_tensors" / f"rank{dp_index_to_str(rank)}" / f"{name}.tensor.swp"


def load(engine: Any, folder: Path, tag: str) -> bool:
    """Every rank must call this. Reads one sub-group of the swapped state at a time."""
    zero = engine.optimizer
    zero.checkpoint_event_prologue()
    # Buffers, the scheduler and the step count.
    if engine._load_checkpoint(str(folder), tag, load_module_strict=False)[0] is None:
        return False
    file = engine._get_zero_ckpt_name(str(folder), tag)
    saved = torch.load(file, map_location="cpu", weights_only=False)["optimizer_state_dict"]
    zero.loss_scaler = saved["loss_scaler"]
    zero._set_fp32_optimizer_param_groups()
    zero.optimizer.load_state_dict(saved["optimizer_state_dict"])
    zero._clear_fp32_optimizer_param_groups()
    masters = zero.fp32_partitioned_groups_flat
    # Held back until a sub-group is swapped in, or the swapper would look for their files.
    states = {
        index: zero.optimizer.state.pop(master, {})
        for index, master in enumerate(masters)
        if zero._swappable_optimizer_subgroup(index)
    }

    def swapped(name: str, like: torch.Tensor) -> torch.Tensor:
        path = swap_file(folder / tag, engine.global_rank, name)
        return torch.from_file(str(path), size=like.numel(), dtype=like.dtype)

    for index, master in enumerate(masters):
        old = saved["fp32_flat_groups"][index]
        if index in states:
            zero._prepare_sub_group(index, set())
            master.data.copy_(swapped(old.ds_id, master))
            state = zero.optimizer.state[master] = states[index]
            for key, value in state.items():
                if torch.is_tensor(value) and value.dim():  # all but the step count is on disk
                    state[key] = swapped(f"{key}-{old.ds_id}", master)
            zero._reassign_or_swap_out_partitioned_parameters(index)
            zero._release_sub_group(index, set())
        else:
            master.data.copy_(old.data)
            zero._reassign_or_swap_out_partitioned_parameters(index)
    zero.checkpoint_event_epilogue()
    return True

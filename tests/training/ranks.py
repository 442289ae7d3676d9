"""One of two ranks that train several contracts in turn, to pay for the imports once.

ranks.py RANK WORK_FOLDER CONTRACT_FOLDER...

A folder named *-interrupted ends with an error where its fourth step would start.
"""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import torch
from deepspeed.accelerator import get_accelerator

from zerolab.training.contract.spec import Contract
from zerolab.training.data.preparation import prepare
from zerolab.training.data.sampler import Sampler
from zerolab.training.engine.loop import train
from zerolab.training.errors import RunError


def three_steps(sampler, step, rows=Sampler.batch):
    swapped = sorted(map(str, work.glob(".zerolab-swap-*/*/*params/rank0/*")))
    print(f"swapped: {swapped[:1]}", flush=True)
    if step > 3 and folder.name.endswith("-interrupted"):
        raise InterruptedError
    return rows(sampler, step)


def watch(module, _):
    """Counts training's passes through an MLP, and how many MLPs are whole at each."""
    if type(module).__name__ == "LlamaMLP" and module.training:
        passes.append(module)
        gathered.append(sum(bool(next(mlp.up_proj.parameters()).numel()) for mlp in set(passes)))


rank, work = int(sys.argv[1]), Path(sys.argv[2])
torch.distributed.init_process_group("gloo", f"file://{work}/meeting", rank=rank, world_size=2)
get_accelerator().is_fp16_supported = lambda: True  # PyTorch has it; DeepSpeed asks for speed
passes, gathered = [], []
torch.nn.modules.module.register_module_forward_pre_hook(watch)
for folder in map(Path, sys.argv[3:]):
    contract = Contract.read(folder)
    source = Path(contract.submission.model_path)
    torch.distributed.broadcast_object_list(shared := [rank or prepare(contract, source)])
    [tokens] = shared
    print(f"case {folder.name}", flush=True)
    passes.clear()
    gathered.clear()
    try:
        with (
            mock.patch.object(Sampler, "batch", three_steps),
            contextlib.suppress(InterruptedError),
        ):
            train(contract, source, tokens)
    except RunError as error:
        print(f"refused: {error}", flush=True)
    print(f"{len(passes)} passes through an MLP, {max(gathered, default=0)} whole", flush=True)
    torch.distributed.barrier()
torch.distributed.destroy_process_group()  # or a group's thread may abort the exit

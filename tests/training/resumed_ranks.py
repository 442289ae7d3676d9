"""One rank of several contracts in turn, each taken over as the entrypoint would.

resumed_ranks.py MEETING_FILE CONTRACT_FOLDER...

A submission whose id ends in -killed stops after its third step, and has saved the second.
"""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import torch

from zerolab.training.contract.spec import Contract
from zerolab.training.data import preparation
from zerolab.training.engine import checkpoints
from zerolab.training.engine.loop import train
from zerolab.training.launch import takeover


def two_steps(self, step, due=checkpoints.Checkpoints.due):
    if step == 3 and contract.submission.id.endswith("-killed"):
        raise InterruptedError
    return due(self, step)


rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=ranks)
for folder in map(Path, sys.argv[2:]):
    contract = Contract.read(folder)
    source, shared = Path(contract.submission.model_path), [None]
    print(f"case {contract.submission.id}", flush=True)
    if rank == 0:
        shared = [preparation.prepare(contract, source)]
        takeover.take_over(contract, source, preparation.digest(shared[0]))
    torch.distributed.broadcast_object_list(shared)
    with (
        mock.patch.object(checkpoints.Checkpoints, "due", two_steps),
        contextlib.suppress(InterruptedError),
    ):
        train(contract, source, shared[0])
    torch.distributed.barrier()
torch.distributed.destroy_process_group()  # or a group's thread may abort the exit

"""One rank, which trains contracts in turn, each with a peak of its own in its memory.json.

peaks.py CONTRACT_FOLDER...
"""

import gc
import sys
from pathlib import Path

import ray.train.torch  # noqa: F401 - which a real rank holds too
import torch

from zerolab.training.contract.spec import Contract
from zerolab.training.data.preparation import prepare
from zerolab.training.engine.loop import train
from zerolab.training.patches.heap import return_freed_memory

torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}/meeting", rank=0, world_size=1)
for folder in map(Path, sys.argv[1:]):
    contract = Contract.read(folder)
    source = Path(contract.submission.model_path)
    tokens = prepare(contract, source)
    gc.collect()
    return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    train(contract, source, tokens)

"""One of two ranks. Prints how far each phase of a run raises the resident memory.

phases.py RANK CONTRACT_FOLDER
"""

import ctypes
import gc
import json
import re
import sys
from pathlib import Path

import deepspeed
import torch
from transformers import LlamaForCausalLM  # noqa: F401 (imports are not a phase)

from zerolab.training.contract.spec import Contract
from zerolab.training.data.preparation import prepare
from zerolab.training.engine import checkpoints, loop
from zerolab.training.model import weights


def resident(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(module, name):
    function = getattr(module, name)

    def measured(*arguments, **named):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
        before = resident("VmRSS")
        result = function(*arguments, **named)
        rises[name] = resident("VmHWM") - before
        return result

    setattr(module, name, measured)


rank, contract = int(sys.argv[1]), Contract.read(Path(sys.argv[2]))
folder, source = Path(contract.submission.folder), Path(contract.submission.model_path)
torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
weights.SHARD_BYTES = 32 * 2**20  # to the model here what 512 MiB is to one of 2.5B
rises = {}
measure(loop, "load_model")
measure(deepspeed, "initialize")
measure(checkpoints.Checkpoints, "save")
measure(loop, "export_model")
torch.distributed.broadcast_object_list(tokens := [rank or prepare(contract, source)])
loop.train(contract, source, tokens[0])
(folder / f"rises-{rank}.json").write_text(json.dumps(rises))

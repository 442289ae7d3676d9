"""One of two ranks that train several contracts in turn, to pay for the imports once.

ranks.py RANK WORK_FOLDER CONTRACT_FOLDER...
"""

import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

from zerolab.training.contract import Contract
from zerolab.training.data import tokenise
from zerolab.training.loop import train

rank, work = int(sys.argv[1]), Path(sys.argv[2])
torch.distributed.init_process_group("gloo", f"file://{work}/meeting", rank=rank, world_size=2)
for folder in map(Path, sys.argv[3:]):
    contract = Contract.read(folder)
    source, tokens = Path(contract.submission.model_path), work / f"tokens-{rank}"
    tokenizer = AutoTokenizer.from_pretrained(source if source.is_dir() else source.parent)
    tokenise(Path(contract.submission.data_path), tokenizer, contract.run.sequence_length, tokens)
    print(f"case {folder.name}", flush=True)
    train(contract, source, tokens)
    torch.distributed.barrier()

"""Prepares each file in turn and reads an epoch of it. Prints the peak of each as JSON, last."""

import ctypes
import gc
import json
import re
import sys
from pathlib import Path

import tokenizers
from data_files import CHATML, contract_for
from transformers import PreTrainedTokenizerFast

from zerolab.training.data.preparation import prepare
from zerolab.training.data.sampler import Sampler

work, peaks = Path.cwd(), {}
# The quickest there is: every word but a digit is the same token.
vocabulary = {word: index for index, word in enumerate("?0123456789")}
words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<|eot|>")
tokenizer.chat_template = CHATML
tokenizer.save_pretrained(work / "model")
for name in sys.argv[1:]:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or rows could hide in memory that imports have freed
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    contract = contract_for(work / f"run-{name}", work / name, eval_fraction=0.01)
    sampler = Sampler(prepare(contract, work / "model"), contract.run, 64)
    rows = sum(len(sampler.batch(step + 1)) for step in range(sampler.steps))
    kib = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    peaks[name] = {"rows": rows + sum(1 for _ in sampler.held_out), "mib": round(kib / 1024)}
print(json.dumps(peaks))

"""Times zerolab's DPO beside TRL's, and its LoRA beside LLaMA-Factory's with packing on.

Each makes one epoch of the same rows from the same weights, in one process and without gradient
checkpointing. Padding is not counted. zerolab's time includes its pass with the reference model.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from training_lab import MODELS, Job, random_words, start, steps_of, write_model

from training import hardware, job_from
from zerolab.cache import cached

TARGETS = {"dpo": 1.5, "lora": 1.2}
_PEERS = {"dpo": "TRL", "lora": "LLaMA-Factory, packing"}
_LLAMA_FACTORY = ("llamafactory==0.9.5", "torch==2.13.0")
_LORA_RANK = 16
# Of a row, the prompt has between these shares.
_PROMPT_SHARES = 0.1, 0.5


def compare(case: str, job: Job, folder: Path) -> bool:
    """Prints the figures. Returns whether the target was met."""
    job = replace(job, workers=1, stage=1)
    python = _llama_factory() if case == "lora" else Path(sys.executable)
    _write_weights(folder / "model", job)
    _write_rows(folder / "rows.jsonl", job, pairs=case == "dpo")
    own: dict[str, Any] = {"method": "dpo"} if case == "dpo" else {"lora": {"rank": _LORA_RANK}}
    submission = start(job, folder, model="./model", data="rows.jsonl", **own)
    steps = steps_of(submission)
    tokens, seconds = (sum(step[key] for step in steps) for key in ("tokens", "seconds"))
    log = (submission / "train.log").read_text("utf-8")
    seconds += sum(map(float, re.findall(r"training examples in ([\d.]+) s", log)))
    settings = {**vars(job), "lora_rank": _LORA_RANK, "tokens": tokens}
    peers = Path(__file__).with_name("tuning_peers.py")
    command = [str(python), str(peers), case, json.dumps(settings)]
    offline = dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1")
    env = os.environ | offline | {"HF_HOME": str(folder / "hub")}
    ended = subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, check=False
    )
    if ended.returncode:
        print(f"{_PEERS[case]} failed:", *ended.stderr.splitlines()[-12:], sep="\n    ")
        return False
    theirs = json.loads((folder / "peer.json").read_bytes())
    ratio, mean_loss = theirs["seconds"] / seconds, sum(s["loss"] for s in steps) / len(steps)
    print(f"\n{case:26}{'tokens/s':>10}{'mean loss':>11}")
    print(f"{'zerolab, under Ray':26}{tokens / seconds:10.0f}{mean_loss:11.4f}")
    print(f"{_PEERS[case]:26}{tokens / theirs['seconds']:10.0f}{theirs['loss']:11.4f}")
    is_met: bool = ratio >= TARGETS[case]
    print(f"zerolab is {ratio:.2f}x. Target, {TARGETS[case]}x: {'met' if is_met else 'missed'}")
    return is_met


def _llama_factory() -> Path:
    """It needs an older transformers, and so an environment of its own."""

    def install(folder: Path) -> None:
        subprocess.run(["uv", "venv", "--quiet", "--python", sys.executable, folder], check=True)
        subprocess.run(
            ["uv", "pip", "install", "--quiet", "-p", folder, *_LLAMA_FACTORY], check=True
        )

    return cached("llama-factory-0.9.5", install) / "bin/python"


def _write_weights(folder: Path, job: Job) -> None:
    import torch
    import transformers

    write_model(folder, job)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder, eos_token_id=1, bos_token_id=None)
    dtype = torch.bfloat16 if job.gpu else torch.float32
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    settings = json.loads((file := folder / "tokenizer_config.json").read_bytes())
    last = f"w{MODELS[job.model][0] - 1}"  # no other word begins with it
    file.write_text(json.dumps(settings | {"eos_token": last, "pad_token": last}), "utf-8")


def _write_rows(file: Path, job: Job, pairs: bool) -> None:
    """Lengths are those of the training benchmark. A pair's two answers differ in theirs."""
    chance, vocabulary = random.Random(0), MODELS[job.model][0] - 1

    def words(count: float) -> str:
        return random_words(chance, vocabulary, max(1, round(count))) + " "

    with file.open("w", encoding="utf-8") as stream:
        for _ in range(job.global_batch * job.steps):
            limit = job.sequence_length - 2
            length = max(4, min(1, chance.lognormvariate(-1.2, 0.7)) * limit)
            asked = length * chance.uniform(*_PROMPT_SHARES)
            row = {
                "prompt": words(asked),
                "chosen" if pairs else "completion": words(length - asked),
            }
            if pairs:
                row["rejected"] = words(
                    min(limit - asked, (length - asked) * chance.uniform(0.5, 1.5))
                )
            print(json.dumps(row), file=stream)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="dpo or lora. Default: both")
    job, arguments = job_from(parser)
    if unknown := set(arguments.cases) - TARGETS.keys():
        parser.error(f"there is no case {min(unknown)}")
    print(f"{hardware(job)}\n{job}", flush=True)
    met = []
    for case in arguments.cases or TARGETS:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            met.append(compare(case, job, Path(folder).absolute()))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()

"""A lab file, a model with random weights and made-up rows, trained by `zerolab train --here`."""

import json
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)
# The last two have the shapes of Llama 3.2 1B and Llama 2 7B. As in the 1B, 8m's head is a fifth.
MODELS = {
    "tiny": (256, 64, 128, 2, 4, 2, True),
    "8m": (4096, 384, 1024, 4, 6, 2, True),
    "1b": (128256, 2048, 8192, 16, 32, 8, True),
    "7b": (32000, 4096, 11008, 32, 32, 32, False),
}
# Keys that give those sizes other layers than a Llama's.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": {},
}


@dataclass(frozen=True)
class Job:
    model: str
    gpu: bool
    workers: int
    sequence_length: int
    global_batch: int
    micro_batch: int
    stage: int
    steps: int
    untimed_steps: int
    family: str = "llama"


CPU = Job("8m", False, 2, 256, 32, 8, 2, 10, 2)
GPU = Job("1b", True, 1, 1024, 32, 8, 2, 45, 5)
TINY = Job("tiny", False, 1, 32, 8, 2, 2, 4, 1)


def train(job: Job, folder: Path, full_rows: bool = False, **keys: Any) -> Path:
    """Returns the submission's folder. `keys` are more of the run's.

    With `full_rows`, every step has the same rows, of full length, so the loss has to fall.
    """
    write_model(folder / "model", job)
    _write_rows(folder / "rows.txt", job, full_rows)
    return start(job, folder, **keys)


def start(job: Job, folder: Path, **keys: Any) -> Path:
    """Like `train`, in a folder that has the model and the rows."""
    run = {
        "model": "model/config.json",
        "data": "rows.txt",
        **{key: getattr(job, key) for key in ("workers", "global_batch", "micro_batch", "steps")},
        "sequence_length": job.sequence_length,
        "long_rows": "cut",
        "zero": {"stage": job.stage},
        "gradient_checkpointing": False,
        "learning_rate": 1e-4,
        "warmup_steps": 0,
        "decay": "constant",
        "max_restarts": 0,
        **keys,
    }
    lab = {"kubeconfig": "never-opened", "runs": {"timed": run}}
    lab |= {"quota": {"gpus": job.workers}} if job.gpu else {}
    (stack := folder / "stacks/Pulumi.lab.yaml").parent.mkdir()
    stack.write_text(json.dumps({"config": {"zerolab:lab": lab}}), encoding="utf-8")
    command = [sys.executable, "-m", "zerolab", "train", str(stack), "timed", "--here", "--json"]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    if ended.returncode:
        raise RuntimeError(ended.stdout or ended.stderr)
    return Path(json.loads(ended.stdout)["metrics_path"]).parent


def steps_of(submission: Path) -> list[dict[str, Any]]:
    lines = (submission / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def notes_of(submission: Path) -> list[str]:
    """What the run said of its fast paths."""
    lines = (submission / "train.log").read_text(encoding="utf-8").splitlines()
    marks = ("fast paths: ", "note: ")
    return [line[line.index(mark) :] for line in lines for mark in marks if mark in line]


def write_model(folder: Path, job: Job) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder.mkdir(parents=True)
    config = dict(zip(_KEYS, MODELS[job.model], strict=True))
    words = {f"w{number}": number for number in range(config["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": {"model_type": job.family, "max_position_embeddings": 8192}
        | config
        | FAMILIES[job.family],
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")


def _write_rows(file: Path, job: Job, full: bool) -> None:
    """Lengths are log-normal, around a third of the longest."""
    chance, vocabulary = random.Random(0), MODELS[job.model][0]
    with file.open("w", encoding="utf-8") as stream:
        for _ in range(job.global_batch * (1 if full else job.steps)):
            share = 1 if full else min(1, chance.lognormvariate(-1.2, 0.7))
            length = max(2, round(share * job.sequence_length))
            print(random_words(chance, vocabulary, length), file=stream)


def random_words(chance: random.Random, vocabulary: int, count: int) -> str:
    """Small numbers are frequent."""
    return " ".join(f"w{int(vocabulary ** chance.random())}" for _ in range(count))

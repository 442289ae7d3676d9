"""One epoch of TRL's DPO or of LLaMA-Factory's LoRA, in a folder that tuning.py has filled.

tuning_peers.py CASE SETTINGS_JSON. It imports nothing of zerolab's, and writes peer.json.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers


class Clock(transformers.TrainerCallback):  # type: ignore[misc]
    def on_train_begin(self, *_: object, **__: object) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self.started

    def on_train_end(self, _arguments: object, state: Any, *_: object, **__: object) -> None:
        found = {"seconds": self.seconds, "loss": state.log_history[-1]["train_loss"]}
        Path("peer.json").write_text(json.dumps(found), encoding="utf-8")


def _arguments(job: dict[str, Any]) -> dict[str, Any]:
    return {
        "output_dir": "peer",
        "num_train_epochs": 1,
        "learning_rate": 1e-4,
        "lr_scheduler_type": "constant",
        "bf16": job["gpu"],
        "use_cpu": not job["gpu"],
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def dpo(job: dict[str, Any]) -> None:
    import datasets
    import trl

    rows = list(map(json.loads, Path("rows.jsonl").read_text("utf-8").splitlines()))
    arguments = trl.DPOConfig(
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=job["global_batch"] // job["micro_batch"],
        max_length=job["sequence_length"],
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "auto"},
        **_arguments(job),
    )
    data = datasets.Dataset.from_list(rows)
    trl.DPOTrainer("model", args=arguments, train_dataset=data, callbacks=[Clock()]).train()


def lora(job: dict[str, Any]) -> None:
    from llamafactory.train.tuner import run_exp

    columns = {"prompt": "prompt", "response": "completion", "query": None}
    known = {"rows": {"file_name": "rows.jsonl", "columns": columns}}
    Path("dataset_info.json").write_text(json.dumps(known), encoding="utf-8")
    # So that a step has about as many tokens as zerolab's, in passes that are no larger.
    packs = max(1, round(job["tokens"] / job["steps"] / job["sequence_length"]))
    passes = -(-packs // job["micro_batch"])
    settings = {
        "model_name_or_path": "model",
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora",
        "lora_rank": job["lora_rank"],
        "dataset": "rows",
        "dataset_dir": ".",
        "template": "empty",
        "packing": True,
        "cutoff_len": job["sequence_length"],
        "per_device_train_batch_size": -(-packs // passes),
        "gradient_accumulation_steps": passes,
        "disable_gradient_checkpointing": True,
    }
    run_exp(settings | _arguments(job), [Clock()])


if __name__ == "__main__":
    {"dpo": dpo, "lora": lora}[sys.argv[1]](json.loads(sys.argv[2]))

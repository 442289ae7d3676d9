"""All that needs a GPU: the benchmarks, then fp16, the offloads and LoRA against the planner.

Without a GPU, the same runs are made on the CPU, but for fp16, and host memory is checked.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import serving
import tuning
from training_lab import Job, notes_of, steps_of, train

from training import compare, job_from
from zerolab.computer import inspect_computer
from zerolab.lab.units import GIB
from zerolab.models.lock import resolve_model
from zerolab.plan.memory import Setting, estimate
from zerolab.training.contract.folder import CONTRACT_FOLDER, MEMORY_FILE, MODEL_FOLDER
from zerolab.training.contract.jobs import Train
from zerolab.training.contract.results import Memory
from zerolab.training.contract.spec import Contract

_SPEEDS = {"speed": "", "speed-dpo": "dpo", "speed-lora": "lora"}
_STEPS = 4
_OVERLOAD_S = 30
# fp16 begins with a loss scale that is too large, and skips steps until it has found one.
_FP16_STEPS = 30
_LORA = {"lora": {"rank": 16, "merge": False}, "gradient_checkpointing": True}
_KEEPING = {"lora": {"rank": 16, "merge": False}, "zero": {"stage": 2}, "micro_batch": 2}
CASES: dict[str, dict[str, Any]] = {
    "stage-2": {"zero": {"stage": 2}},
    "no-fused-kernels": {"zero": {"stage": 2}, "fused_kernels": False},
    "fp16": {"zero": {"stage": 2}, "precision": "fp16", "steps": _FP16_STEPS},
    "offload-optimizer": {"zero": {"stage": 2, "offload": "optimizer"}},
    "offload-all": {"zero": {"stage": 3, "offload": "all"}},
    "offload-nvme": {"zero": {"stage": 3, "offload": "nvme"}},
    "lora": {"zero": {"stage": 3}, **_LORA},
    # One rank's shard is the whole model, so only this shows on one GPU what stays gathered.
    "lora-offload-all": {"zero": {"stage": 3, "offload": "all"}, **_LORA},
    "qlora": {"zero": {"stage": 2}, "quantization": "nf4", **_LORA},
    "qlora-offload-all": {"zero": {"stage": 3, "offload": "all"}, "quantization": "nf4", **_LORA},
    "dora": {**_KEEPING, "lora": {"rank": 16, "merge": False, "dora": True}},
    "adamw-8bit": {"zero": {"stage": 2}, "optimizer": "adamw_8bit"},
    # Without the flash kernel, as on a T4, grouped heads must still get a fused one.
    "grouped-heads": {**_KEEPING, "precision": "fp32"},
    "experts": {**_KEEPING, "family": "mixtral", "zero": {"stage": 3, "offload": "all"}},
    "linear-attention": {**_KEEPING, "family": "qwen3_5_text"},
    "eager-attention": {**_KEEPING, "family": "gpt_oss"},
}


def check(name: str, job: Job, folder: Path) -> bool:
    """Rows are of full length, since the plan is for the fullest pass."""
    keys = dict(CASES[name])
    # A model that is larger than what stage 3 may keep gathered anyway.
    model = "7b" if "lora" in name and job.model == "1b" else job.model
    job = replace(
        job, model=model, steps=keys.pop("steps", _STEPS), family=keys.pop("family", "llama")
    )
    try:
        submission = train(job, folder, full_rows=True, **keys)
    except RuntimeError as error:
        print(f"{name}: failed: {error}", flush=True)
        return False
    contract = Contract.read(submission / CONTRACT_FOLDER).of_kind(Train)
    run, shape = contract.run, resolve_model(str(contract.submission.model_path)).shape
    assert shape
    setting = Setting.from_ds_config(
        contract.ds_config,
        ranks=run.workers,
        sequence_length=run.sequence_length,
        checkpointing=run.gradient_checkpointing,
        lora_rank=run.lora.rank if run.lora else None,
        accelerator="gpu" if job.gpu else "cpu",
    )
    setting = replace(
        setting,
        quantization=run.quantization,
        dora=bool(run.lora and run.lora.dora),
        eight_bit_adam=run.optimizer == "adamw_8bit",
    )
    if cards := inspect_computer().cards:
        setting = replace(setting, capability=cards[0].capability)
    plan, steps = estimate(shape, setting), steps_of(submission)
    ranks = Memory(**json.loads((submission / MEMORY_FILE).read_bytes())).ranks
    host = max(rank.host_bytes for rank in ranks)
    # Each is the real peak, the predicted one, and the most that the plan leaves room for.
    figures = {"host": (host, plan.host_bytes_per_rank, plan.host_required_bytes_per_rank)}
    if job.gpu:
        outside = sum(plan.gpu_overhead_terms[key] for key in ("CUDA context", "NCCL"))
        peak = max(rank.gpu_allocated_bytes or 0 for rank in ranks)
        figures["GPU"] = peak, plan.gpu_allocated_bytes, plan.gpu_required_bytes - outside
    first, last = steps[0]["loss"], steps[-1]["loss"]
    faults = [f"{place} is over" for place, (real, _, room) in figures.items() if real > room]
    faults += [] if last and first and last < first else ["the loss did not fall"]
    print(f"\n{name}, {model}: {', '.join(faults) or 'ok'}")
    print(f"  {steps[-1]['tokens_per_s']:.0f} tokens/s, loss from {first} to {last}")
    for place, (real, predicted, room) in figures.items():
        print(
            f"  {place} {real / GIB:.2f} GiB, predicted {predicted / GIB:.2f} "
            f"({predicted / real - 1:+.0%}), room for {room / GIB:.2f}"
        )
    print(*(f"  {note}" for note in notes_of(submission)), sep="\n", flush=True)
    return not faults


def _speed(name: str, job: Job, folder: Path) -> bool:
    try:
        return tuning.compare(_SPEEDS[name], job, folder) if _SPEEDS[name] else compare(job, folder)
    except RuntimeError as error:
        print(f"zerolab failed: {error}")
        return False


def _serve(_: str, job: Job, folder: Path) -> bool:
    """By vLLM if there is a GPU and `vllm` is on PATH."""
    export = train(replace(job, steps=1), folder) / MODEL_FOLDER
    return asyncio.run(serving.measure(export, _OVERLOAD_S))


def main() -> None:
    parts = {**dict.fromkeys(_SPEEDS, _speed), "serve": _serve, **dict.fromkeys(CASES, check)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(parts)}. Default: all")
    job, arguments = job_from(parser)
    if unknown := [name for name in arguments.cases if name not in parts]:
        parser.error(f"there is no case {unknown[0]}; choose among {', '.join(parts)}")
    passed = []
    for name in arguments.cases or parts:
        if name == "fp16" and not job.gpu:
            continue
        started = time.monotonic()
        # A folder for each, since a checkpoint of the 1B model is 15 GB.
        with tempfile.TemporaryDirectory(dir=arguments.folder) as work:
            folder = Path(work).absolute()
            passed.append(parts[name](name, job, folder))
        print(f"  {name} took {time.monotonic() - started:.0f} s", flush=True)
    print(f"\n{sum(passed)} of {len(passed)} passed, on the {'GPU' if job.gpu else 'CPU'}")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()

"""One rank of a peer, which repeats a zerolab submission: its weights, rows and DeepSpeed config.

training_peers.py PEER SUBMISSION_FOLDER RESULT_FILE, with RANK, LOCAL_RANK and WORLD_SIZE set
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import deepspeed
import torch
import transformers
from accelerate import DistributedType, PartialState  # type: ignore[import-untyped]
from transformers.utils import is_flash_attn_2_available

from zerolab.training.contract.folder import CONTRACT_FOLDER
from zerolab.training.contract.jobs import Train
from zerolab.training.contract.spec import Contract, TrainContract
from zerolab.training.data.groups import Group
from zerolab.training.data.sampler import Sampler
from zerolab.training.data.token_files import Row
from zerolab.training.engine import fast_paths
from zerolab.training.engine.batching import BatchPartitioner, lay_out
from zerolab.training.model.loading import load_model

Batches = list[list[Row]]


class Clock(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def padded(rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    """To the longest row of the micro-batch, as the Trainer's collators do."""
    tensors = [torch.tensor(row["input_ids"]) for row in rows]
    labels = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def trainer(
    peer: str, contract: TrainContract, model: Any, batches: Batches, clock: Clock
) -> float:
    config, packs = dict(contract.ds_config), "packing" in peer
    rates = config.pop("optimizer")["params"]
    if os.environ["DS_ACCELERATOR"] == "cpu":
        # Accelerate knows several CPU ranks, and DeepSpeed, but not the two together.
        PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    arguments = transformers.TrainingArguments(
        str(Path(contract.submission.folder, peer)),
        deepspeed=config,
        per_device_train_batch_size=config["train_micro_batch_size_per_gpu"],
        gradient_accumulation_steps=config["gradient_accumulation_steps"],
        bf16=config["bf16"]["enabled"],
        learning_rate=rates["lr"],
        lr_scheduler_type="constant",
        max_steps=len(batches),
        train_sampling_strategy="sequential",
        use_liger_kernel="Liger" in peer,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    if packs and is_flash_attn_2_available():
        model.set_attn_implementation("flash_attention_2")
    made = transformers.Trainer(
        model=model,
        args=arguments,
        train_dataset=[{"input_ids": row.ids.tolist()} for rows in batches for row in rows],
        data_collator=transformers.DataCollatorWithFlattening() if packs else padded,
        callbacks=[clock],
    )
    # Each rank has only its own part of it.
    loss = torch.tensor(made.train().training_loss, device=arguments.device)
    torch.distributed.all_reduce(loss)
    if not isinstance(made.model_wrapped, deepspeed.DeepSpeedEngine):
        raise SystemExit("the Trainer did not use DeepSpeed")
    return loss.item() / contract.run.workers


def bare(peer: str, contract: TrainContract, model: Any, batches: Batches, clock: Clock) -> float:
    """Every pass is on the device before the clock starts, and nothing is logged."""
    run, rank = contract.run, torch.distributed.get_rank()
    config = {**contract.ds_config, "timers": {"throughput": {"enabled": False}}}
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    size, is_fast = engine.train_micro_batch_size_per_gpu(), "fast paths" in peer
    packs = is_fast and fast_paths.choose(engine, run).packs

    def passes_of(rows: list[Row]) -> list[Any]:
        if is_fast:
            partitioner = BatchPartitioner(run.workers, size, run.sequence_length, packs)
            own = partitioner.partition([Group((row,)) for row in rows])[rank]
            return [lay_out([g.rows[0] for g in each], packs).to(engine.device) for each in own]
        mine = [{"input_ids": row.ids.tolist()} for row in rows[rank :: run.workers]]
        laid = [padded(mine[at : at + size]) for at in range(0, len(mine), size)]
        return [
            {key: each[key].to(engine.device) for key in ("input_ids", "labels")} for each in laid
        ]

    steps = [(passes_of(rows), sum(len(row.ids) - 1 for row in rows)) for rows in batches]
    total = torch.zeros((), device=engine.device)
    for passes, targets in steps:
        for number, batch in enumerate(passes, 1):
            engine.set_gradient_accumulation_boundary(number == len(passes))
            if is_fast:
                loss = engine(batch, scale=run.workers / targets) / targets
            else:
                loss = engine(**batch, use_cache=False, num_items_in_batch=targets).loss
            engine.backward(loss * run.workers, scale_wrt_gas=False)
            engine.step()
            total += loss.detach()
        clock.on_step_end()
    torch.distributed.all_reduce(total)
    return total.item() / len(steps)


def main(peer: str, submission: Path, result: Path) -> None:
    contract = Contract.read(submission / CONTRACT_FOLDER).of_kind(Train)
    rank = int(os.environ["RANK"])
    backend = "nccl" if os.environ["DS_ACCELERATOR"] == "cuda" else "gloo"
    if backend == "nccl":
        torch.cuda.set_device(rank)
    meeting = f"file://{result.with_suffix('.meeting')}"
    torch.distributed.init_process_group(
        backend, meeting, rank=rank, world_size=contract.run.workers
    )
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # as in zerolab's loop
    deepspeed.init_distributed(backend)
    sampler = Sampler(submission / "tokens", contract.run, contract.ds_config["train_batch_size"])
    batches = [[g.rows[0] for g in sampler.batch(step + 1)] for step in range(sampler.steps)]
    torch.manual_seed(contract.run.seed)
    model, clock = load_model(contract, Path(str(contract.submission.model_path))), Clock()
    loss = (trainer if "Trainer" in peer else bare)(peer, contract, model, batches, clock)
    if rank == 0:
        result.write_text(json.dumps({"ends": clock.ends, "loss": loss}), encoding="utf-8")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))

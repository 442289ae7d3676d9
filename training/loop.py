"""The training loop of one rank. torch.distributed is set up already."""

import json
import math
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import deepspeed
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy

from zerolab.training import checkpoints
from zerolab.training.contract import (
    CHECKPOINT_FOLDER,
    METRICS_FILE,
    MODEL_FOLDER,
    Contract,
    RunError,
)
from zerolab.training.data import Schedule
from zerolab.training.model import export_model, load_model

IGNORED = -100

Rows = Sequence[NDArray[np.int32]]


def train(contract: Contract, source: Path, tokens: Path) -> None:
    """`source` is the model's folder or config.json, and `tokens` what `tokenise` wrote."""
    run, folder = contract.run, Path(contract.submission.folder)
    # Otherwise DeepSpeed compiles this op at every start on a CPU, and fails without a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(torch.distributed.get_backend())
    rank = torch.distributed.get_rank()

    torch.manual_seed(run.seed)
    model = load_model(contract, source)
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=contract.ds_config
    )
    done = checkpoints.restore(engine, folder / CHECKPOINT_FOLDER)
    schedule = Schedule(tokens, run, engine.train_batch_size())
    held = sum(getattr(p, "ds_tensor", p).numel() for p in model.parameters())
    print(
        f"rank {rank} of {run.workers} on {socket.gethostname()}: "
        f"ZeRO stage {int(engine.zero_optimization_stage())}, holds {held} parameters, "
        f"starts at step {done + 1}",
        flush=True,
    )
    if rank == 0:
        _forget_steps_after(done, folder / METRICS_FILE)

    for step in range(done + 1, schedule.steps + 1):
        started = time.monotonic()
        torch.manual_seed(hash((run.seed, step, rank)))  # dropout is the same after a restart
        rows = schedule.rows(step)
        loss = _step(engine, rows, rank, run.workers)
        if not math.isfinite(loss):
            raise RunError(f"the loss became {loss} at step {step}; lower learning_rate")
        if rank == 0:
            seconds = time.monotonic() - started
            count = sum(map(len, rows))
            record = {
                "step": step,
                "total_steps": schedule.steps,
                "loss": loss,
                "tokens": count,
                "seconds": round(seconds, 4),
                "tokens_per_s": round(count / seconds, 1),
            }
            # Closing the file is what shows the line to other NFS clients.
            with (folder / METRICS_FILE).open("a") as stream:
                stream.write(json.dumps(record) + "\n")
            print(f"step {step}/{schedule.steps} loss {loss:.4f}", flush=True)
        if step % run.checkpoint_steps == 0 or step == schedule.steps:
            checkpoints.save(engine, folder / CHECKPOINT_FOLDER, step)

    export_model(model, source if source.is_dir() else source.parent, folder / MODEL_FOLDER)


def _step(engine: Any, rows: Rows, rank: int, workers: int) -> float:
    """One optimizer step. Returns the mean loss over every token that the whole batch predicts."""
    size, accumulation = (
        engine.train_micro_batch_size_per_gpu(),
        engine.gradient_accumulation_steps(),
    )
    targets = max(1, sum(len(row[1:]) for row in rows))
    mine = rows[rank::workers]
    total = torch.zeros((), device=engine.device)
    # Always as many passes, even with no rows left: the other ranks wait in collectives.
    for index in range(accumulation):
        ids, mask, labels = (
            t.to(engine.device) for t in _pad(mine[index * size : (index + 1) * size])
        )
        logits = engine(input_ids=ids, attention_mask=mask, use_cache=False).logits
        loss = (
            cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum") / targets
        )
        # DeepSpeed averages over ranks and micro-batches, which would weigh short rows too much.
        engine.backward(loss * workers * accumulation)
        engine.step()
        total += loss.detach()
    torch.distributed.all_reduce(total)
    return total.item()


def _pad(rows: Rows) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Token ids, the attention mask, and the token that each place should predict."""
    shape = (max(1, len(rows)), max([1, *map(len, rows)]))
    ids, mask = torch.zeros(shape, dtype=torch.long), torch.zeros(shape, dtype=torch.long)
    labels = torch.full(shape, IGNORED)
    mask[:, 0] = 1  # attention over nothing is NaN
    for index, row in enumerate(rows):
        tokens = torch.tensor(row)
        ids[index, : len(row)] = tokens
        mask[index, : len(row)] = 1
        labels[index, : len(row[1:])] = tokens[1:]
    return ids, mask, labels


def _forget_steps_after(done: int, metrics: Path) -> None:
    lines = metrics.read_text().splitlines(keepends=True) if metrics.exists() else []
    metrics.write_text("".join(lines[:done]))

"""One optimizer step, and one evaluation, as a rank makes them."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from zerolab.training.data.token_files import Row
from zerolab.training.engine.batching import BatchPartitioner, MicroBatch, lay_out, tokens
from zerolab.training.engine.objective import evaluating
from zerolab.training.errors import RunError


@dataclass(frozen=True)
class RankBatch:
    """A rank's part of a batch."""

    micro_batches: list[MicroBatch]
    label_count: int
    """How many tokens the whole batch learns."""
    rank_tokens: list[int]


@dataclass(frozen=True)
class StepResult:
    loss: float
    """The mean over every token that the whole batch learns."""
    learning_rate: float
    grad_norm: float | None
    """Before clipping. NaN if the gradients are not finite, and None if DeepSpeed takes none."""
    applied: bool
    """False if DeepSpeed has left the weights as they were, because the gradients overflowed."""
    forward_seconds: list[float]
    """The time of each rank's forward passes."""


class Stepper:
    def __init__(self, engine: Any, sequence_length: int, packed: bool) -> None:
        self._engine, self._rank = engine, torch.distributed.get_rank()
        self._on_gpu = engine.device.type == "cuda"
        workers, size = torch.distributed.get_world_size(), engine.train_micro_batch_size_per_gpu()
        self._partitioner = BatchPartitioner(workers, size, sequence_length, packed)

    def rank_batches(self, batches: Iterable[Sequence[Row]]) -> Iterator[RankBatch]:
        """Prefetches: another thread reads and lays out each batch during the step before it."""
        prepared = map(self._rank_batch, batches)
        with ThreadPoolExecutor(1) as thread:
            ahead = thread.submit(next, prepared, None)
            while rank_batch := ahead.result():
                ahead = thread.submit(next, prepared, None)
                yield rank_batch

    def _rank_batch(self, rows: Sequence[Row]) -> RankBatch:
        by_rank = self._partitioner.partition(rows)
        micro_batches = [lay_out(each, self._partitioner.packed) for each in by_rank[self._rank]]
        if self._on_gpu:
            with torch.cuda.device(self._engine.device):  # or this thread would wake GPU 0
                micro_batches = [each.pinned() for each in micro_batches]
        label_count = sum(int(row.learned[1:].sum()) for row in rows)
        return RankBatch(micro_batches, label_count, [sum(map(tokens, each)) for each in by_rank])

    def step(self, rank_batch: RankBatch) -> StepResult:
        """Nothing of ours waits for the GPU until the optimizer has stepped."""
        engine, workers = self._engine, self._partitioner.workers
        rate = engine.get_lr()[0]
        # DeepSpeed averages over the ranks. A mean of micro-batches would overweigh short rows.
        weight = workers / max(1, rank_batch.label_count)
        scale = weight * (engine._get_optimizer_loss_scale() or 1.0)
        total, spans = torch.zeros((), device=engine.device), []
        for number, batch in enumerate(rank_batch.micro_batches, 1):
            is_last = number == len(rank_batch.micro_batches)
            engine.set_gradient_accumulation_boundary(is_last)
            started = self._now()
            loss = engine(batch.to(engine.device), scale=scale)
            spans.append((started, self._now()))
            engine.backward(loss * weight, scale_wrt_gas=False)
            total += loss.detach()
            if not is_last:
                engine.step()  # only counts the micro-batch
        norm = self._update()
        totals = torch.zeros(1 + workers)
        totals[0] = total.item()
        totals[1 + self._rank] = sum(self._seconds(*span) for span in spans)
        torch.distributed.all_reduce(totals := totals.to(engine.device))
        summed, *seconds = totals.tolist()
        return StepResult(
            summed / max(1, rank_batch.label_count), rate, norm, engine.was_step_applied(), seconds
        )

    def _update(self) -> float | None:
        """Returns the gradients' norm."""
        engine, norm = self._engine, None
        if engine.optimizer is engine.basic_optimizer:  # stage 0 in fp32 keeps none
            gradients = [p.grad for p in engine.module.parameters() if p.grad is not None]
            norm = torch.nn.utils.get_total_norm(gradients)
        try:
            engine.step()
        except Exception as error:
            if "loss scale already at minimum" not in str(error):
                raise
            raise RunError(
                "the gradients overflow fp16 even at the lowest loss scale; "
                "use precision: bf16 or fp32, or lower learning_rate"
            ) from None
        if norm is None and (norm := engine.get_global_grad_norm()) is None:
            return None
        found = float(norm)
        return found if 0 <= found < math.inf else math.nan  # DeepSpeed writes NaN as -1

    def evaluate(self, rows: Sequence[Row]) -> float:
        """The mean loss over every learned token of `rows`."""
        engine, size = self._engine, self._engine.train_batch_size()
        unread = iter(rows)
        total, label_count = torch.zeros((), dtype=torch.float64, device=engine.device), 0
        with evaluating(engine):
            for rank_batch in self.rank_batches(
                iter(lambda: list(itertools.islice(unread, size)), [])
            ):
                label_count += rank_batch.label_count
                for batch in rank_batch.micro_batches:
                    total += engine(batch.to(engine.device))
        torch.distributed.all_reduce(total)
        return total.item() / max(1, label_count)

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1000 if self._on_gpu else end - start)

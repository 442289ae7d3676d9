"""One optimizer step, and one evaluation, as a rank makes them."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from zerolab.training.data.token_files import Row
from zerolab.training.engine.batching import BatchPartitioner, MicroBatch, lay_out, tokens
from zerolab.training.engine.objective import evaluating
from zerolab.training.errors import RunError
from zerolab.training.methods.base import LOSS, Method
from zerolab.training.patches import rehearsal
from zerolab.training.patches.private_names import loss_scale


@dataclass(frozen=True)
class RankBatch:
    """A rank's part of a batch."""

    micro_batches: list[MicroBatch]
    divisor: int
    """The method's, for the whole batch."""
    rank_tokens: list[int]


@dataclass(frozen=True)
class StepResult:
    loss: float
    """The mean over the whole batch."""
    metrics: dict[str, float]
    """The method's other means."""
    learning_rate: float
    grad_norm: float | None
    """Before clipping. NaN if the gradients are not finite, and None if DeepSpeed takes none."""
    applied: bool
    """False if DeepSpeed has left the weights as they were, because the gradients overflowed."""
    forward_seconds: list[float]
    """The time of each rank's forward passes."""


class Stepper:
    def __init__(self, engine: Any, method: Method, sequence_length: int, packed: bool) -> None:
        self._engine, self._method, self._rank = engine, method, torch.distributed.get_rank()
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
        rank_tokens = [sum(map(tokens, each)) for each in by_rank]
        return RankBatch(micro_batches, self._method.divisor(rows), rank_tokens)

    def _sums(self, batch: MicroBatch, scale: float = 1.0) -> dict[str, torch.Tensor]:
        return self._method.sums(lambda: self._engine(batch.to(self._engine.device), scale=scale))

    def step(self, rank_batch: RankBatch) -> StepResult:
        """Nothing of ours waits for the GPU until the optimizer has stepped."""
        engine, workers = self._engine, self._partitioner.workers
        rate = engine.get_lr()[0]
        # DeepSpeed averages over the ranks. A mean of micro-batches would overweigh short rows.
        divisor = max(1, rank_batch.divisor)
        weight = workers / divisor
        scale = weight * loss_scale(engine)
        sums: dict[str, torch.Tensor] = {}
        spans = []
        for number, batch in enumerate(rank_batch.micro_batches, 1):
            is_last = number == len(rank_batch.micro_batches)
            engine.set_gradient_accumulation_boundary(is_last)
            started = self._now()
            found = self._sums(batch, scale)
            spans.append((started, self._now()))
            engine.backward(found[LOSS] * weight, scale_wrt_gas=False)
            sums = {name: value.detach() + sums.get(name, 0) for name, value in found.items()}
            if not is_last:
                engine.step()  # only counts the micro-batch
        norm = self._update()
        own = [value.item() for value in sums.values()] + [0.0] * workers
        own[len(sums) + self._rank] = sum(self._seconds(*span) for span in spans)
        torch.distributed.all_reduce(reduced := torch.tensor(own, device=engine.device))
        totals = reduced.tolist()
        means = {name: total / divisor for name, total in zip(sums, totals, strict=False)}
        loss = means.pop(LOSS)
        return StepResult(loss, means, rate, norm, engine.was_step_applied(), totals[len(sums) :])

    def rehearse(self, longest: Row) -> None:
        """One pass of the largest size that these rows allow, which changes nothing.

        A run that does not fit then fails at once, and not when its longest rows meet.
        """
        engine, parts = self._engine, self._partitioner
        rows = math.ceil(engine.train_batch_size() / parts.workers)
        count = parts.micro_batch * parts.sequence_length // len(longest.ids)
        count = min(rows, count if parts.packed else parts.micro_batch)
        row = Row(longest.ids, np.ones_like(longest.learned))
        with rehearsal.undone(engine):
            engine.set_gradient_accumulation_boundary(True)
            found = self._sums(lay_out([row] * count, parts.packed), 1 / (count * len(row.ids)))
            engine.backward(found[LOSS] * 0, scale_wrt_gas=False)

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
        """The mean loss over all of `rows`."""
        engine, size = self._engine, self._engine.train_batch_size()
        unread = iter(rows)
        total, divisor = torch.zeros((), dtype=torch.float64, device=engine.device), 0
        with evaluating(engine):
            for rank_batch in self.rank_batches(
                iter(lambda: list(itertools.islice(unread, size)), [])
            ):
                divisor += rank_batch.divisor
                for batch in rank_batch.micro_batches:
                    total += self._sums(batch)[LOSS]
        torch.distributed.all_reduce(total)
        return total.item() / max(1, divisor)

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1000 if self._on_gpu else end - start)

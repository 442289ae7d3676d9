"""One optimizer step, and one evaluation, as a rank makes them."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from zerolab.training.contract.settings import ROWS_PER_EXAMPLE
from zerolab.training.data.groups import Group
from zerolab.training.data.token_files import Row
from zerolab.training.engine.batching import BatchPartitioner, MicroBatch, lay_out, tokens
from zerolab.training.engine.objective import evaluating
from zerolab.training.errors import RunError
from zerolab.training.methods.base import LOSS, Method, Shares, Totals, row_sums
from zerolab.training.patches import rehearsal
from zerolab.training.patches.private_names import loss_scale


@dataclass(frozen=True)
class RankBatch:
    """A rank's part of a batch."""

    micro_batches: list[tuple[MicroBatch, list[Group]]]
    groups: Sequence[Group]
    """Of all ranks."""
    rank_tokens: list[int]


@dataclass(frozen=True)
class _Forward:
    engine: Any
    batch: MicroBatch
    scale: float = 1.0
    """What the backward pass will multiply the method's loss by."""

    def cross_entropy(self, factor: float) -> torch.Tensor:
        total: torch.Tensor = self._run(factor * self.scale)
        return total * factor

    def token_log_probs(self) -> torch.Tensor:
        return -self._run(None)

    def _run(self, scale: float | None) -> torch.Tensor:
        losses: torch.Tensor = self.engine(self.batch.to(self.engine.device), scale=scale)
        return losses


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
    """Every rank must make the same calls."""

    def __init__(self, engine: Any, method: Method, sequence_length: int, packed: bool) -> None:
        self._engine, self._method, self._rank = engine, method, torch.distributed.get_rank()
        self._on_gpu = engine.device.type == "cuda"
        self._group_rows = rows = ROWS_PER_EXAMPLE[method.run.method]
        workers, size = torch.distributed.get_world_size(), engine.train_micro_batch_size_per_gpu()
        self._partitioner = BatchPartitioner(workers, size, rows * sequence_length, packed)
        self._row_partitioner = BatchPartitioner(workers, rows * size, sequence_length, packed)

    def rank_batches(self, batches: Iterable[Sequence[Group]]) -> Iterator[RankBatch]:
        """Prefetches: another thread reads and lays out each batch during the step before it."""
        prepared = map(self._rank_batch, batches)
        with ThreadPoolExecutor(1) as thread:
            ahead = thread.submit(next, prepared, None)
            while rank_batch := ahead.result():
                ahead = thread.submit(next, prepared, None)
                yield rank_batch

    def _rank_batch(self, groups: Sequence[Group]) -> RankBatch:
        by_rank = self._partitioner.partition(groups)
        micro_batches = [(self._laid_out(each), each) for each in by_rank[self._rank]]
        if self._on_gpu:
            with torch.cuda.device(self._engine.device):  # or this thread would wake GPU 0
                micro_batches = [(batch.pinned(), each) for batch, each in micro_batches]
        return RankBatch(micro_batches, groups, [sum(map(tokens, each)) for each in by_rank])

    def _laid_out(self, groups: Sequence[Group]) -> MicroBatch:
        rows = [row for group in groups for row in self._method.rows(group)]
        return lay_out(rows, self._partitioner.packed)

    def step(self, rank_batch: RankBatch) -> StepResult:
        """Supervised steps wait for the GPU only once the optimizer has stepped."""
        engine, workers = self._engine, self._partitioner.workers
        rate = engine.get_lr()[0]
        totals = self._method.totals(rank_batch.groups, self.log_probs)
        scale = workers * loss_scale(engine)  # DeepSpeed averages over the ranks
        sums: Shares = {}
        spans = []
        for number, (batch, groups) in enumerate(rank_batch.micro_batches, 1):
            is_last = number == len(rank_batch.micro_batches)
            engine.set_gradient_accumulation_boundary(is_last)
            started = self._now()
            found = self._method.shares(_Forward(engine, batch, scale), groups, totals)
            spans.append((started, self._now()))
            engine.backward(found[LOSS] * workers, scale_wrt_gas=False)
            sums = {name: value.detach() + sums.get(name, 0) for name, value in found.items()}
            if not is_last:
                engine.step()  # only counts the micro-batch
        norm = self._update()
        own = [value.item() for value in sums.values()] + [0.0] * workers
        own[len(sums) + self._rank] = sum(self._seconds(*span) for span in spans)
        torch.distributed.all_reduce(reduced := torch.tensor(own, device=engine.device))
        added = reduced.tolist()
        means = dict(zip(sums, added, strict=False))
        loss = means.pop(LOSS)
        return StepResult(loss, means, rate, norm, engine.was_step_applied(), added[len(sums) :])

    def log_probs(self, rows: Sequence[Row]) -> list[float]:
        """Of each row's learned tokens, without gradients. Every rank gets all of them."""
        engine, parts = self._engine, self._row_partitioner
        found = torch.zeros(len(rows), device=engine.device)
        singles = [Group((row,), number) for number, row in enumerate(rows)]
        with evaluating(engine):
            for groups in parts.partition(singles)[self._rank]:
                own = [group.rows[0] for group in groups]
                forward = _Forward(engine, lay_out(own, parts.packed))
                found[[group.number for group in groups]] = row_sums(forward.token_log_probs(), own)
        torch.distributed.all_reduce(found)
        return found.tolist()

    def rehearse(self, longest: Row) -> None:
        """One pass of the largest size that these rows allow, which changes nothing.

        A run that does not fit then fails at once, and not when its longest rows meet.
        """
        engine, parts = self._engine, self._partitioner
        row = Row(longest.ids, np.arange(len(longest.ids)) > 0)
        group = Group((row,) * self._group_rows)
        if self._method.has_reference:
            group = replace(group, reference=(0.0, 0.0))
        most = parts.micro_batch * parts.group_tokens // group.tokens
        count = math.ceil(engine.train_batch_size() / parts.workers)
        groups = [group] * min(count, most if parts.packed else parts.micro_batch)
        totals = self._method.totals(groups, lambda rows: [0.0] * len(rows))
        with rehearsal.undone(engine):
            engine.set_gradient_accumulation_boundary(True)
            found = self._method.shares(_Forward(engine, self._laid_out(groups)), groups, totals)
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

    def evaluate(self, groups: Sequence[Group]) -> dict[str, float]:
        """The `LOSS` and the method's metrics, as if all of `groups` were one batch."""
        engine, size = self._engine, self._engine.train_batch_size()
        starts = range(0, len(groups), size)
        totals: Totals = defaultdict(float)
        for start in starts:
            batch_totals = self._method.totals(groups[start : start + size], self.log_probs)
            for name, value in batch_totals.items():
                totals[name] += value
        sums: Shares = {}
        with evaluating(engine):
            for rank_batch in self.rank_batches(groups[start : start + size] for start in starts):
                for batch, own in rank_batch.micro_batches:
                    found = self._method.shares(_Forward(engine, batch), own, totals)
                    sums = {name: part.double() + sums.get(name, 0) for name, part in found.items()}
        torch.distributed.all_reduce(reduced := torch.stack(list(sums.values())))
        return dict(zip(sums, reduced.tolist(), strict=True))

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1000 if self._on_gpu else end - start)

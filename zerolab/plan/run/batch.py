"""global_batch = workers x micro_batch x accumulation"""

from dataclasses import dataclass

from zerolab.lab.problems import RunPath, either
from zerolab.lab.run_schema import Run
from zerolab.plan.findings import Findings
from zerolab.training.contract.settings import ROWS_PER_EXAMPLE

GLOBAL_BATCH = 32
MICRO_BATCH_TOKENS = 2048
"""Where the memory of a card cannot be checked."""
_LARGEST_MICRO_BATCH = 128


@dataclass(frozen=True)
class Batch:
    workers: int
    micro_batch: int
    accumulation: int

    @property
    def global_batch(self) -> int:
        return self.workers * self.micro_batch * self.accumulation


def plan_batch(
    path: RunPath, run: Run, workers: int, sequence_length: int, findings: Findings
) -> Batch | None:
    least = run.micro_batch or 1
    unit = workers * least
    total = run.global_batch or unit * max(1, round(GLOBAL_BATCH / unit))
    if total % unit:
        below = total // unit * unit
        ways: list[object] = [size for size in (below, below + unit) if size]
        if total % workers == 0:
            ways.append(f"micro_batch: {_largest_divisor(total // workers, least)}")
        elif total % least == 0:
            pod = run.gpus_per_pod or 1
            if total % (least * pod) == 0 and workers >= pod:
                ways.append(
                    f"workers: {pod * _largest_divisor(total // least // pod, workers // pod)}"
                )
        among = f"{workers} worker{'s' * (workers > 1)}"
        among += f" with micro_batch {least}" if least > 1 else ""
        findings.problem(
            path.key("global_batch"),
            f"{total} does not divide among {among}",
            f"use {either(ways)}",
        )
        return None
    rows = total // workers
    most = MICRO_BATCH_TOKENS // (sequence_length * ROWS_PER_EXAMPLE[run.method])
    micro_batch = run.micro_batch or _largest_divisor(rows, most)
    return Batch(workers, micro_batch, rows // micro_batch)


def batch_options(batch: Batch, on_gpus: bool) -> list[Batch]:
    """The splits of that batch, from the smallest micro-batch. A CPU gains nothing by a larger."""
    rows = batch.micro_batch * batch.accumulation
    sizes = range(1, min(rows, _LARGEST_MICRO_BATCH if on_gpus else batch.micro_batch) + 1)
    return [Batch(batch.workers, size, rows // size) for size in sizes if rows % size == 0]


def _largest_divisor(number: int, limit: int) -> int:
    return next((d for d in range(min(number, limit, 2**16), 1, -1) if number % d == 0), 1)

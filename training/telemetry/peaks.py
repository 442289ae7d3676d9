"""memory.json: the most that each rank has held, beside the plan's prediction. Needs no torch.

Each rank keeps a file of its own, and memory.json is merged from those. A collective would not do:
a rank that has run out of memory cannot join one.
"""

import contextlib
import resource
import shutil
import threading
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from zerolab.training.contract.folder import MEMORY_FILE
from zerolab.training.contract.results import Memory, RankMemory
from zerolab.training.contract.spec import Contract

_RANKS_FOLDER = ".memory"
_EVERY_S = 2.0

GpuPeaks = Callable[[], tuple[int, int] | tuple[None, None]]


def host_peak_bytes() -> int:
    # Not getrusage where there is a choice: on Linux it starts from the parent's peak.
    with contextlib.suppress(FileNotFoundError):
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS, in bytes


class Recorder:
    """Records from a thread, so that a rank that is killed in mid-step leaves recent figures."""

    def __init__(self, contract: Contract, rank: int, gpu_peaks: GpuPeaks) -> None:
        self.step = 0
        self._contract, self._rank, self._gpu_peaks = contract, rank, gpu_peaks
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_current, daemon=True)

    def __enter__(self) -> Self:
        self._record()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        self._record()

    def now(self) -> Memory:
        allocated, reserved = self._gpu_peaks()
        mine = RankMemory(
            rank=self._rank,
            gpu_allocated_bytes=allocated,
            gpu_reserved_bytes=reserved,
            host_bytes=host_peak_bytes(),
        )
        return Memory(step=self.step, predicted=self._contract.run.predicted, ranks=(mine,))

    def _keep_current(self) -> None:
        while not self._ended.wait(_EVERY_S):
            self._record()

    def _record(self) -> None:
        _write(_rank_file(self._contract, self._rank), self.now())
        if self._rank == 0:
            merge(self._contract)


def merge(contract: Contract, parts: Iterable[Memory] | None = None) -> Memory | None:
    """Brings memory.json up to date, by default from the ranks' files. None if there are none."""
    file = Path(contract.submission.folder, MEMORY_FILE)
    if parts is None:
        parts = _read(_rank_file(contract, rank) for rank in range(contract.run.workers))
    # The old figures count too: they may be from before a restart.
    new, old = list(parts), _read([file])
    by_rank: dict[int, list[RankMemory]] = {}
    for record in (record for part in old + new for record in part.ranks):
        by_rank.setdefault(record.rank, []).append(record)
    if not by_rank:
        return None
    memory = Memory(
        step=max([min((part.step for part in new), default=0), *(part.step for part in old)]),
        predicted=(new + old)[0].predicted,
        ranks=tuple(_most(by_rank[rank]) for rank in sorted(by_rank)),
    )
    if [memory] != old:
        _write(file, memory)
    return memory


def forget(contract: Contract) -> None:
    """Before a start with another setting, whose prediction the old peaks say nothing about."""
    shutil.rmtree(Path(contract.submission.folder, _RANKS_FOLDER), ignore_errors=True)
    Path(contract.submission.folder, MEMORY_FILE).unlink(missing_ok=True)


def comparison(memory: Memory) -> str:
    """One line for the log."""
    most, plan = _most(list(memory.ranks)), memory.predicted
    figures = {
        "GPU": (most.gpu_allocated_bytes, plan and plan.gpu_allocated_bytes),
        "host": (most.host_bytes, plan and plan.host_bytes),
    }
    parts = [
        f"{name} {real / 2**30:.2f} GiB"
        + (f" ({real / planned:.0%} of the predicted {planned / 2**30:.2f})" if planned else "")
        for name, (real, planned) in figures.items()
        if real is not None
    ]
    return f"peak memory of a rank up to step {memory.step}: {', '.join(parts)}"


def _most(records: list[RankMemory]) -> RankMemory:
    columns = {key: [getattr(each, key) for each in records] for key in RankMemory.model_fields}
    return RankMemory.model_validate(
        {key: max((v for v in row if v is not None), default=None) for key, row in columns.items()}
    )


def _rank_file(contract: Contract, rank: int) -> Path:
    return Path(contract.submission.folder, _RANKS_FOLDER, f"rank-{rank}.json")


def _read(files: Iterable[Path]) -> list[Memory]:
    found = []
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            found.append(Memory.model_validate_json(file.read_bytes()))
    return found


def _write(file: Path, memory: Memory) -> None:
    draft = file.with_name(f".partial-{uuid.uuid4().hex}")
    # A full disk here must neither end the run nor hide the error that did.
    with contextlib.suppress(OSError):
        try:
            file.parent.mkdir(exist_ok=True)
            draft.write_text(memory.model_dump_json(indent=2) + "\n", encoding="utf-8")
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)

"""Says in a line why training failed, what to do, and whether to start again. Needs no torch."""

import os
import re
import traceback
from dataclasses import dataclass
from pathlib import Path

from zerolab.training.contract.folder import LOG_FILE
from zerolab.training.contract.results import Memory
from zerolab.training.contract.spec import Contract
from zerolab.training.errors import RunError
from zerolab.training.telemetry import peaks

_LESS_ON_THE_GPU = "lower micro_batch or sequence_length, or set zero: {stage: 3, offload: all}"
_IN_VAIN = (
    "waited in vain for the others; run `zerolab verify`, and set nvidia.p2p: false if it is true"
)
_LOST = ("WorkerHealthCheckFailedError", "ActorDiedError", "WorkerCrashedError")
_POD_LOST = r"NodeDiedError|PreemptionError|node has died|node was terminated|received SIGTERM"
# NCCL's watchdog ends the process, so this is only in the log.
_WATCHDOG = b"Watchdog caught collective operation timeout"
# A peak is sampled, so a rank that the kernel has killed may be seen a little below its limit.
_NEAR_LIMIT = 0.8
_HUNG = r"Timed out waiting \d+ms|collective operation timeout|NCCLHangError"
_CUT_OFF = r"Connection (closed|reset) by peer|Broken pipe|ncclRemoteError|ncclSystemError"


@dataclass(frozen=True)
class Failure:
    message: str
    retryable: bool = False
    """Whether starting again from the checkpoint may get past it."""
    known: bool = True
    shortage: str = ""
    """What ran out, if a smaller setting would take less of it."""


def hung_collective(seconds: float) -> str:
    return (
        f"the ranks did not finish an all-reduce within {seconds:.0f} s; set nvidia.p2p: false if "
        "it is true, let the nodes reach each other on all ports, and run `zerolab verify`"
    )


def explain(
    error: BaseException, contract: Contract, memory: Memory | None, log: bytes = b""
) -> Failure:
    """One rank's failure makes the others fail too, so the most telling of them is taken."""
    failures: dict[int, BaseException] = getattr(error, "worker_failures", None) or {-1: error}
    causes = {rank: getattr(each, "_base_exc", each) for rank, each in failures.items()}
    for cause in causes.values():
        if isinstance(cause, RunError):
            return Failure(str(cause))
    texts = {rank: f"{type(cause).__name__}: {cause}".strip() for rank, cause in causes.items()}

    def who(pattern: str) -> str:
        rank = next((rank for rank, text in texts.items() if re.search(pattern, text)), None)
        return "" if rank is None else "Ray" if rank < 0 else f"rank {rank}"

    if rank := who(r"CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED"):
        shortage = f"{rank} ran out of GPU memory{_gpu(memory)}"
        return Failure(f"{shortage}; {_LESS_ON_THE_GPU}", shortage=shortage)
    if rank := who(r"running low on memory|DefaultCPUAllocator|Cannot allocate memory|^MemoryE"):
        shortage = f"{rank} ran out of host memory{_host(contract, memory)}"
        on_cpu = contract.run.accelerator == "cpu"  # on GPUs, a smaller setting takes more of it
        return Failure(f"{shortage}; {_more_host(contract)}", shortage=shortage if on_cpu else "")
    if rank := who(r"Error building extension|Unable to JIT load|Ninja is required|ds_opt_adam"):
        return Failure(
            f"{rank} could not compile a DeepSpeed op, for the reason above in the log; remove the "
            "key that needs it from the DeepSpeed file, or set image to one with a compiler"
        )
    if who(r"No space left on device|Disk quota exceeded"):
        return Failure(f"the disk of {contract.submission.folder} is full; make room there")
    if who(r"node timed out during startup"):
        return Failure("Ray did not start in time; try again when the computer is less busy")
    if _WATCHDOG in log:
        return Failure(f"NCCL timed out: a rank {_IN_VAIN}", retryable=True)
    if rank := who(_POD_LOST):
        cause = "lost its pod, which was deleted or evicted, or whose node is gone"
        return Failure(f"{rank} {cause}{_if_near_limit(contract, memory)}", retryable=True)
    if rank := who("|".join(_LOST)):
        return Failure(f"{rank} was killed{_if_near_limit(contract, memory)}", retryable=True)
    if rank := who(_HUNG):
        return Failure(f"{rank} {_IN_VAIN}", retryable=True)
    if own := [text for text in texts.values() if not re.search(_CUT_OFF, text)]:
        return Failure(own[0], known=False)
    cause = f"lost touch with another rank{_if_near_limit(contract, memory)}"
    return Failure(f"{who(_CUT_OFF)} {cause}", retryable=True)


def _if_near_limit(contract: Contract, memory: Memory | None) -> str:
    """The kernel kills without a word, so memory is blamed only where the figures point to it."""
    run = contract.run
    ram_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit_bytes = run.pods.rank_memory_bytes if run.pods else ram_bytes // run.workers
    if not memory or max(rank.host_bytes for rank in memory.ranks) < _NEAR_LIMIT * limit_bytes:
        return ""
    return f", probably for want of host memory{_host(contract, memory)}; {_more_host(contract)}"


def _figures(**sizes: int | None) -> str:
    known = [f"{name} {size / 2**30:.1f} GiB" for name, size in sizes.items() if size]
    return f" ({', '.join(known)})" if known else ""


def _gpu(memory: Memory | None) -> str:
    if not memory:
        return ""
    return _figures(
        reached=max(rank.gpu_allocated_bytes or 0 for rank in memory.ranks),
        predicted=memory.predicted.gpu_allocated_bytes if memory.predicted else None,
    )


def _host(contract: Contract, memory: Memory | None) -> str:
    run = contract.run
    return _figures(
        reached=max(rank.host_bytes for rank in memory.ranks) if memory else None,
        predicted=run.predicted.host_bytes if run.predicted else None,
        limit=run.pods.rank_memory_bytes if run.pods else None,
    )


def _more_host(contract: Contract) -> str:
    more = "raise memory_per_worker" if contract.run.pods else "use fewer workers"
    return f"{more}, offload less or use lora"


def explain_and_log(error: Exception, contract: Contract, log_start: int | None = None) -> Failure:
    """Prints the traceback of an error whose cause is not known.

    `log_start` is where the log stood when the ranks that have failed were started.
    """
    log = b""
    if log_start is not None:
        with Path(contract.submission.folder, LOG_FILE).open("rb") as stream:
            stream.seek(log_start)
            log = b"".join(line for line in stream if _WATCHDOG in line)
    failure = explain(error, contract, peaks.merge(contract), log)
    if not failure.known:
        traceback.print_exception(error)
    return failure

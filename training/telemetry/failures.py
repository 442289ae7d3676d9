"""Says in a line why training failed, what to do, and whether to start again. Needs no torch."""

import re
import traceback
from dataclasses import dataclass

from zerolab.training.contract.results import Memory
from zerolab.training.contract.spec import Contract
from zerolab.training.errors import RunError
from zerolab.training.telemetry import peaks

_LESS_ON_THE_GPU = "lower micro_batch or sequence_length, or set zero: {stage: 3, offload: all}"
_LOST = ("WorkerHealthCheckFailedError", "ActorDiedError", "NodeDiedError", "PreemptionError")
_HUNG = r"Timed out waiting \d+ms|collective operation timeout|NCCLHangError"
_CUT_OFF = r"Connection (closed|reset) by peer|Broken pipe|ncclRemoteError|ncclSystemError"


@dataclass(frozen=True)
class Failure:
    message: str
    retryable: bool = False
    """Whether starting again from the checkpoint may get past it."""
    known: bool = True


def hung_collective(seconds: float) -> str:
    return (
        f"the ranks did not finish an all-reduce within {seconds:.0f} s; set nvidia.p2p: false if "
        "it is true, let the nodes reach each other on all ports, and run `zerolab verify`"
    )


def explain(error: BaseException, contract: Contract, memory: Memory | None) -> Failure:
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
        return Failure(f"{rank} ran out of GPU memory{_gpu(memory)}; {_LESS_ON_THE_GPU}")
    if rank := who(r"running low on memory|DefaultCPUAllocator|Cannot allocate memory|^MemoryE"):
        return Failure(f"{rank} ran out of host memory{_host(contract, memory)}")
    if rank := who(r"Error building extension|Unable to JIT load|Ninja is required|ds_opt_adam"):
        return Failure(
            f"{rank} could not compile a DeepSpeed op, for the reason above in the log; remove the "
            "key that needs it from the DeepSpeed file, or set image to one with a compiler"
        )
    if who(r"No space left on device|Disk quota exceeded"):
        return Failure(f"the disk of {contract.submission.folder} is full; make room there")
    if who(r"node timed out during startup"):
        return Failure("Ray did not start in time; try again when the computer is less busy")
    if rank := who("|".join(_LOST)):
        cause = "was killed or lost its pod. Exit code -9 or OOMKilled means too little host memory"
        return Failure(f"{rank} {cause}{_host(contract, memory)}", retryable=True)
    if rank := who(_HUNG):
        remedy = "run `zerolab verify`, and set nvidia.p2p: false if it is true"
        return Failure(f"{rank} waited in vain for the others; {remedy}", retryable=True)
    if own := [text for text in texts.values() if not re.search(_CUT_OFF, text)]:
        return Failure(own[0], known=False)
    remedy = f"If it was killed, it may have had too little host memory{_host(contract, memory)}"
    return Failure(f"{who(_CUT_OFF)} lost touch with another rank. {remedy}", retryable=True)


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
    figures = _figures(
        reached=max(rank.host_bytes for rank in memory.ranks) if memory else None,
        predicted=run.predicted.host_bytes if run.predicted else None,
        limit=run.pods.rank_memory_bytes if run.pods else None,
    )
    more = "raise memory_per_worker" if run.pods else "use fewer workers"
    return f"{figures}; {more}, offload less or use lora"


def explain_and_log(error: Exception, contract: Contract) -> Failure:
    """Prints the traceback of an error whose cause is not known."""
    failure = explain(error, contract, peaks.merge(contract))
    if not failure.known:
        traceback.print_exception(error)
    return failure

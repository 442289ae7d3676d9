"""Errors as Ray Train hands them over, with the words that torch, Ray and DeepSpeed use."""

import re
import threading
from unittest import mock

import pytest
import torch
from labs import plan_of, write_tiny_model
from ray.core.generated.common_pb2 import ActorDiedErrorContext
from ray.exceptions import ActorDiedError, OutOfMemoryError
from ray.train import WorkerGroupError
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

from zerolab.training.contract.records import Submission
from zerolab.training.contract.results import Memory, RankMemory
from zerolab.training.contract.spec import Contract
from zerolab.training.engine.optimizers import factories
from zerolab.training.errors import RunError
from zerolab.training.launch.ray_ranks import check_all_reduce
from zerolab.training.telemetry.failures import explain

CUT_OFF = RuntimeError("[pair.cc:547] Connection closed by peer [10.0.0.2]:4021")
KILLED = WorkerHealthCheckFailedError("A worker health check failed.", ActorDiedError())
_GONE = "The actor died because its node has died. Node Id: 5f\n\treceived SIGTERM"
POD_DELETED = WorkerHealthCheckFailedError(
    "A worker health check failed.",
    ActorDiedError(ActorDiedErrorContext(error_message=_GONE, actor_id=bytes(16))),
)
LOW = OutOfMemoryError("Task was killed due to the node running low on memory.")


@pytest.fixture(scope="module")
def contract(tmp_path_factory):
    write_tiny_model((work := tmp_path_factory.mktemp("failures")) / "tiny")
    run = {"model": "./tiny", "data": "a.txt", "memory_per_worker": "3Gi"}
    submission = Submission(id="1", folder="/shared/runs/a/1", data_path="", model_path=None)
    plan = plan_of(work, {"sandbox": {}, "runs": {"a": run}})
    return plan.runs["a"].contract.with_run(submission=submission)


@pytest.mark.parametrize(
    ("cause", "retryable", "said"),
    [
        (RunError("the loss became nan"), False, "^the loss became nan$"),
        (
            torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nGPU 0 has"),
            False,
            r"^rank 1 ran out of GPU memory \(reached 20.0 GiB\); lower micro_batch",
        ),
        (KILLED, True, r"^rank 1 was killed.* host memory .*2.5 GiB, predicted .*limit 3.0 GiB"),
        (WorkerHealthCheckFailedError("failed", LOW), False, "host memory.*memory_per_worker"),
        (RuntimeError("Error building extension 'cpu_adam'"), False, "could not compile"),
        (RuntimeError("Timed out waiting 1800000ms for recv"), True, "waited in vain"),
        (OSError(28, "No space left on device"), False, "disk of /shared/runs/a/1 is full"),
        (Exception("The current node timed out during startup. This"), False, "^Ray did not start"),
        (KeyError("x"), False, "^KeyError: 'x'$"),
        (CUT_OFF, True, "lost touch"),
    ],
)
def test_the_first_cause_is_told_in_a_line_and_not_what_it_did_to_other_ranks(
    contract, cause, retryable, said
):
    rank = RankMemory(
        rank=1, gpu_allocated_bytes=20 * 2**30, gpu_reserved_bytes=None, host_bytes=5 * 2**29
    )
    memory = Memory(step=1, predicted=None, ranks=(rank,))
    failure = explain(WorkerGroupError("", {0: CUT_OFF, 1: cause}), contract, memory)
    assert re.search(said, failure.message)
    assert (failure.retryable, "\n" in failure.message) == (retryable, False)


@pytest.mark.parametrize(
    ("cause", "log", "said"),
    [
        (KILLED, b"", "^rank 1 was killed$"),
        (CUT_OFF, b"", "^rank 0 lost touch with another rank$"),
        (POD_DELETED, b"", "^rank 1 lost its pod, which was deleted"),
        (
            KILLED,
            b"[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(",
            "^NCCL timed",
        ),
    ],
)
def test_host_memory_is_not_blamed_when_there_was_enough(contract, cause, log, said):
    rank = RankMemory(rank=1, gpu_allocated_bytes=None, gpu_reserved_bytes=None, host_bytes=2**30)
    memory = Memory(step=1, predicted=None, ranks=(rank,))
    failure = explain(WorkerGroupError("", {0: CUT_OFF, 1: cause}), contract, memory, log)
    assert re.search(said, failure.message)
    assert (failure.retryable, "memory" in failure.message) == (True, False)


def test_an_all_reduce_that_hangs_or_miscounts_ends_the_run_with_a_remedy():
    released = threading.Event()
    with mock.patch("torch.distributed.get_world_size", return_value=2):
        with (
            mock.patch("torch.distributed.all_reduce", lambda _: released.wait()),
            pytest.raises(RunError, match=r"did not finish an all-reduce.*nvidia\.p2p"),
        ):
            check_all_reduce(gpu=False, timeout_s=0.05)
        released.set()
        with mock.patch("torch.distributed.all_reduce"), pytest.raises(RunError, match="wrong sum"):
            check_all_reduce(gpu=False, timeout_s=60)


def test_a_schedule_that_would_raise_before_the_last_step_is_refused_at_the_start(contract):
    block = {"type": "OneCycleLR", "params": {"max_lr": 0.1, "total_steps": 6}}
    cyclic = Contract(contract.run, {**contract.ds_config, "scheduler": block})
    with pytest.raises(RunError, match=r"after 6 of the run's 7 steps; .*total_steps to 7"):
        factories(cyclic, 7)
    make_optimizer, make_schedule = factories(cyclic, 6)
    schedule = make_schedule(optimizer := make_optimizer([torch.nn.Parameter(torch.zeros(1))]))
    for _ in range(6):
        optimizer.step()
        schedule.step()
    assert schedule.last_epoch == 6

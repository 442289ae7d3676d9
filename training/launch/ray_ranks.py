"""Starts the ranks with Ray Train, and waits for them."""

import gc
import os
import threading
import uuid
from pathlib import Path
from typing import Any

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from zerolab.training.contract.spec import TrainContract
from zerolab.training.errors import RunError
from zerolab.training.launch.ray_cluster import rank_threads, uses_gpus
from zerolab.training.telemetry import failures

ALL_REDUCE_S = 120


def fit(contract: TrainContract, source: Path, tokens: Path) -> None:
    run = contract.run
    gpu = uses_gpus(contract)
    print(f"training on {run.workers} {'GPU' if gpu else 'CPU'} worker(s)", flush=True)
    TorchTrainer(
        _rank,
        train_loop_config={"contract": contract, "source": source, "tokens": tokens, "gpu": gpu},
        # Ray gives a rank as many threads as it has CPUs.
        scaling_config=ScalingConfig(
            num_workers=run.workers,
            use_gpu=gpu,
            resources_per_worker={"CPU": rank_threads(contract), "GPU": int(gpu)},
        ),
        run_config=RunConfig(
            name=uuid.uuid4().hex[:8],  # Ray would take a name that it knows for the same run
            storage_path=str(Path(contract.submission.folder, "ray")),
            worker_runtime_env={"env_vars": _allocator_settings() if gpu else {}},
            # The entrypoint decides: Ray would also repeat what must fail again.
            failure_config=FailureConfig(max_failures=0, max_preemption_failures=0),
        ),
    ).fit()


def _allocator_settings() -> dict[str, str]:
    """Packing gives each pass another size, which leaves holes in segments that cannot grow."""
    if os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        return {}
    return {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}


def _rank(settings: dict[str, Any]) -> None:
    os.environ["DS_ACCELERATOR"] = "cuda" if settings["gpu"] else "cpu"  # read at import
    check_all_reduce(settings["gpu"], ALL_REDUCE_S)
    gc.disable()  # imports make millions of objects, and no garbage
    from zerolab.training.engine.loop import train

    gc.freeze()
    gc.enable()
    train(settings["contract"], settings["source"], settings["tokens"])


def check_all_reduce(gpu: bool, timeout_s: float) -> None:
    """In a thread, since NCCL can hang where no time limit of torch's applies."""
    import torch

    device = torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")
    outcome: list[bool | Exception] = []

    def reduce() -> None:
        try:
            if gpu:
                torch.cuda.set_device(device)  # each thread has its own
            torch.distributed.all_reduce(ones := torch.ones(2**20, device=device))
            outcome.append(bool((ones == torch.distributed.get_world_size()).all()))
        except Exception as error:
            outcome.append(error)

    (thread := threading.Thread(target=reduce, daemon=True)).start()
    thread.join(timeout_s)
    if not outcome:
        raise RunError(failures.hung_collective(timeout_s))
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    if not outcome[0]:  # peer-to-peer copies under an IOMMU have been seen to do that
        raise RunError("an all-reduce between the ranks gave a wrong sum; set nvidia.p2p: false")

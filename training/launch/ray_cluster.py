"""The Ray cluster of a submission: its pods', or one that is started on this computer."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import ray

from zerolab.training.contract import scratch
from zerolab.training.contract.spec import Contract

_LOCAL_OBJECT_STORE_BYTES = 200 * 2**20
_TIDY_S = 60


def rank_threads(contract: Contract) -> int:
    run = contract.run
    return run.pods.rank_threads if run.pods else max(1, (os.cpu_count() or 1) // run.workers)


def uses_gpus(contract: Contract) -> bool:
    run = contract.run
    enough = ray.cluster_resources().get("GPU", 0) >= run.workers
    return run.accelerator == "gpu" or (run.accelerator == "auto" and enough)


@contextlib.contextmanager
def connected(contract: Contract) -> Iterator[None]:
    if contract.run.pods:
        ray.init()
    else:
        ray.init(
            address="local",
            num_cpus=rank_threads(contract) * contract.run.workers,
            include_dashboard=False,
            object_store_memory=_LOCAL_OBJECT_STORE_BYTES,
        )
    try:
        yield
    finally:
        if swap := scratch.swap_folder(contract):
            _remove_on_every_node(swap)
        ray.shutdown()


def _remove_on_every_node(folder: Path) -> None:
    """When one rank fails, Ray kills the others before they can tidy up."""
    remove = ray.remote(num_cpus=0)(lambda: shutil.rmtree(folder, ignore_errors=True))
    with contextlib.suppress(ray.exceptions.RayError):  # the next run on that disk will do it
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
        tasks = [remove.options(label_selector={"ray.io/node-id": n}).remote() for n in nodes]
        ray.get(tasks, timeout=_TIDY_S)

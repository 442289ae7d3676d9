"""Runs the server with Ray Serve on the submission's Ray cluster, until it is stopped."""

import signal
from pathlib import Path
from typing import Any

from ray import serve
from ray.serve.config import BackpressureConfig

from zerolab.training.contract.folder import READY_FILE
from zerolab.training.contract.jobs import Serve
from zerolab.training.contract.serving import Serving
from zerolab.training.contract.spec import Contract
from zerolab.training.launch.ray_cluster import connected, rank_threads, uses_gpus
from zerolab.training.patches import replica_port

# For requests that are about to be refused, or that only ask for the health.
_SPARE_REQUESTS = 256
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class _Replica:
    async def __init__(self, settings: Serving, gpu: bool) -> None:  # type: ignore[misc]
        from zerolab.training.serve.server import open_server  # the head needs no torch

        replica_port.bind_to_node_address()
        self._routes, self._engine = await open_server(settings, "cuda" if gpu else "cpu")

    def __serve_build_asgi_app__(self) -> Any:
        return self._routes.app

    async def check_health(self) -> None:
        """Ray Serve replaces a replica that raises here."""
        if not self._engine.is_running():
            raise RuntimeError("the engine has stopped")


def run(contract: Contract[Serve]) -> str:
    """Returns why it could not start."""
    settings, ready = contract.run.serving, Path(contract.submission.folder, READY_FILE)
    ready.unlink(missing_ok=True)  # from before the head was lost
    with connected(contract):
        gpu, threads = uses_gpus(contract), rank_threads(contract)
        deployment = serve.deployment(
            serve.ingress()(_Replica),
            name="model",
            ray_actor_options={"num_cpus": threads, "num_gpus": int(gpu)},
            # Requests wait at our gate, which knows their priority, and not in Ray's queue.
            max_ongoing_requests=settings.max_batch + settings.max_queue + _SPARE_REQUESTS,
            max_queued_requests=_SPARE_REQUESTS,
            backpressure_config=BackpressureConfig(status_code=429, retry_after_s=1),
            max_constructor_retry_count=1,
            graceful_shutdown_timeout_s=2,
        )
        address = {"host": settings.host, "port": settings.port}
        serve.start(proxy_location="HeadOnly", http_options=address, logging_config=_QUIET)
        try:
            serve.run(deployment.bind(settings, gpu), logging_config=_QUIET)
        except RuntimeError as error:
            print(error, flush=True)
            return f"the model did not load: {str(error).strip().splitlines()[-1]}"
        print(f"serving {settings.name} on {'a GPU' if gpu else 'the CPU'}", flush=True)
        ready.touch()
        while True:
            signal.pause()

"""Puts the server together, and keeps an engine running behind it."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable, Iterator

import uvicorn

from zerolab.training.contract.serving import Serving
from zerolab.training.serve.engine import Engine
from zerolab.training.serve.gate import Gate
from zerolab.training.serve.metrics import Metrics
from zerolab.training.serve.routes import Routes

_POLL_S = 0.2
_MOST_CONNECTIONS = 20_000


class _Web(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are for the job, which must also end its engine."""
        yield


def _open_engine(
    settings: Serving, gpus: int, gate: Gate, metrics: Metrics
) -> contextlib.AbstractAsyncContextManager[Engine]:
    """vLLM's image lacks some of what the other engine imports."""
    if settings.engine == "vllm":
        from zerolab.training.serve.vllm_engine import engine as vllm

        return vllm.open_engine(settings, gpus, gate, metrics)
    from zerolab.training.serve.transformers_engine import engine as transformers

    return transformers.open_engine(settings, gpus, gate, metrics)


@contextlib.asynccontextmanager
async def _listening(routes: Routes, listener: socket.socket) -> AsyncIterator[None]:
    limits = {"timeout_graceful_shutdown": 1, "limit_concurrency": _MOST_CONNECTIONS}
    web = _Web(uvicorn.Config(routes.app, log_level="error", lifespan="off", ws="none", **limits))  # type: ignore[arg-type]
    task = asyncio.create_task(web.serve([listener]))
    try:
        yield
    finally:
        web.should_exit = True
        await task


async def serve(
    settings: Serving, gpus: int, listener: socket.socket, on_ready: Callable[[Routes], None]
) -> None:
    """Returns once it has been idle for `idle_s`. Raises if an engine does not start."""
    metrics = Metrics(gate := Gate(settings))
    routes = Routes(settings, gate, metrics)
    async with _listening(routes, listener):
        while True:
            async with _open_engine(settings, gpus, gate, metrics) as engine:
                routes.use(engine)
                on_ready(routes)
                while engine.is_running():
                    if settings.idle_s and routes.idle_s >= settings.idle_s:
                        return
                    await asyncio.sleep(_POLL_S)
            routes.use(None)
            del engine  # or two copies of the weights would be held
            print("the engine has stopped, and is started again", flush=True)

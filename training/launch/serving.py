"""Runs a model server until it is stopped or has been idle for long enough. Needs no Ray."""

import asyncio
import signal
import socket
import sys
from pathlib import Path

from zerolab.training.contract.folder import READY_FILE
from zerolab.training.contract.jobs import Serve
from zerolab.training.contract.spec import Contract
from zerolab.training.errors import RunError, StoppedError
from zerolab.training.model import download
from zerolab.training.serve.server import serve


def run(contract: Contract[Serve]) -> str:
    """Returns why it could not start."""
    job, ready = contract.run, Path(contract.submission.folder, READY_FILE)
    ready.unlink(missing_ok=True)  # from a pod that was lost
    settings, gpus = job.serving, job.workers * (job.accelerator == "gpu")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    if job.model.name:
        folder = download.model_folder(job.model, contract.submission)
        settings = settings.model_copy(update={"model_path": str(folder)})

    def on_ready(_: object) -> None:
        place = f"{gpus} GPU(s)" if gpus else "the CPU"
        print(f"serving {', '.join(settings.adapters)} by {settings.engine} on {place}", flush=True)
        ready.touch()

    try:
        asyncio.run(serve(settings, gpus, listener, on_ready))
    except (RunError, OSError, ValueError) as error:
        return f"the model did not load: {error}"
    raise StoppedError(f"It had no request for {settings.idle_s} s, its --idle time")

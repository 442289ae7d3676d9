"""Keeps a shell's or a notebook's pod open until it has been idle for long enough."""

import asyncio
import math
import signal
import sys
import time
from pathlib import Path

from zerolab.training.contract.folder import READY_FILE
from zerolab.training.contract.jobs import Shell
from zerolab.training.contract.session import SSH_PORT, Session
from zerolab.training.contract.spec import Contract
from zerolab.training.errors import StoppedError
from zerolab.training.interactive import activity, home, ssh
from zerolab.training.interactive.jupyter import Jupyter

_WARNING_S = 300
_LOOK_S = 5


def run(contract: Contract[Shell]) -> str:
    """Returns why it failed."""
    ready = Path(contract.submission.folder, READY_FILE)
    ready.unlink(missing_ok=True)  # from a pod that was lost
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    home.prepare()
    return asyncio.run(_keep_open(contract.run, ready))


def warning(job: Shell, idle_s: float, open_s: float) -> str:
    """The same from when it is due, so that it is told once."""
    if job.idle_s and idle_s > job.idle_s - (ahead_s := min(_WARNING_S, job.idle_s // 2)):
        return f"nobody is using it, so it ends in {_spoken(ahead_s)} unless that changes"
    if (limit_s := job.time_limit_s) and open_s > limit_s - (
        ahead_s := min(_WARNING_S, limit_s // 2)
    ):
        return f"it reaches its time limit in under {_spoken(ahead_s)}"
    return ""


def _spoken(seconds: int) -> str:
    return f"{seconds} s" if seconds < 120 else f"{math.ceil(seconds / 60)} minutes"


async def _keep_open(job: Shell, ready: Path) -> str:
    began, jupyter = time.time(), Jupyter() if job.notebook else None
    await (server := ssh.Server(home.variables())).listen(SSH_PORT)
    while jupyter and jupyter.process.poll() is None and jupyter.last_use() is None:
        await asyncio.sleep(0.3)
    load, used, told = activity.Load(), time.time(), None
    while not jupyter or jupyter.process.poll() is None:
        if job.idle_s and time.time() > used + job.idle_s:
            raise StoppedError(f"Nobody had used it for {_spoken(job.idle_s)}, its --idle time")
        session = Session(
            token=jupyter.token if jupyter else None,
            stays=job.stays or server.was_used,
            warning=warning(job, time.time() - used, time.time() - began) if job.idle_s else "",
        )
        if session != told:
            if session.warning:
                print(session.warning, flush=True)
                activity.tell_terminals(session.warning)
            (draft := ready.with_name(f".partial-{ready.name}")).write_text(
                session.model_dump_json()
            )
            draft.replace(ready)
            told = session
        await asyncio.sleep(_LOOK_S)
        in_notebooks = await asyncio.to_thread(jupyter.last_use) if jupyter else None
        now = time.time()
        signs = (activity.last_key(), in_notebooks or 0, now * load.was_busy(server.received_bytes))
        used = min(now, max(used, *signs))
    if status := jupyter.process.returncode:
        return f"JupyterLab ended with status {status}; `zerolab logs` has its output"
    raise StoppedError("JupyterLab was shut down")

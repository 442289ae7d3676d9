"""A session for debugging: a queued job whose pod only waits."""

import contextlib
import fcntl
import json
import os
import select
import struct
import sys
import termios
import tty
from collections.abc import Iterator

from zerolab.errors import ZerolabError
from zerolab.kube import Kube, Process
from zerolab.lab.stack import SHARED
from zerolab.lab.units import format_duration
from zerolab.plan.fit.reservation import Wish, reserve
from zerolab.plan.run_file import Limits, hardware_for
from zerolab.training.contract.jobs import Shell
from zerolab.training.contract.spec import Contract

USUAL_TIME_S = 3600
_RUN = "shell"
_PING_S = 20
_STDOUT, _STDERR, _STATUS, _RESIZE = 1, 2, 3, 4


def plan_shell(limits: Limits, user: str, gpus: int | None, time: str | None) -> Contract[Shell]:
    lab = limits.lab
    hardware = hardware_for(user, lab)
    has_gpus = hardware.gpus > 0
    if gpus is not None and bool(gpus) != has_gpus:
        why = "every worker of this lab has a GPU" if has_gpus else "this lab has no GPUs"
        raise ZerolabError(f"--gpus {gpus}: {why}", "leave the option out")
    most_s = (lab.queue and lab.queue.time_limit_s) or USUAL_TIME_S
    wish = Wish(gpus or 1, time=time or format_duration(min(most_s, USUAL_TIME_S)))
    return Contract(Shell(**reserve(_RUN, wish, hardware).envelope), {})


def enter(kube: Kube, namespace: str, pod: str, command: str | None) -> int:
    """Bash in that pod, on this terminal unless there is a command. Returns its exit status."""
    start = ["env", f"--chdir={SHARED}", f"TERM={os.environ.get('TERM', 'xterm')}", "bash"]
    if command is not None:
        with kube.execute(namespace, pod, [*start, "-c", command], stdin=False) as process:
            return _relay(process, None)
    with kube.execute(namespace, pod, start, tty=True) as process, _raw(sys.stdin.fileno()):
        return _relay(process, sys.stdin.fileno())


@contextlib.contextmanager
def _raw(terminal: int) -> Iterator[None]:
    before = termios.tcgetattr(terminal)
    tty.setraw(terminal)
    try:
        yield
    finally:
        termios.tcsetattr(terminal, termios.TCSADRAIN, before)


def _relay(process: Process, terminal: int | None) -> int:
    size, idle_s = b"", 0
    outputs = {_STDOUT: sys.stdout.buffer, _STDERR: sys.stderr.buffer}
    while True:
        if terminal is not None:
            now = fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8))
            if now != size:
                rows, columns, *_ = struct.unpack("HHHH", size := now)
                process.send(json.dumps({"Width": columns, "Height": rows}).encode(), _RESIZE)
        sources = [process.fileno(), *([] if terminal is None else [terminal])]
        ready = sources[:1] if process.has_more() else select.select(sources, [], [], 1)[0]
        idle_s = 0 if ready else idle_s + 1
        if idle_s and idle_s % _PING_S == 0:
            process.send(b"")  # or something on the way would take the connection for dead
        if terminal is not None and terminal in ready:
            if not (typed := os.read(terminal, 2**12)):
                return 0
            process.send(typed)
        if sources[0] not in ready:
            continue
        channel, data = process.frame()
        if channel in outputs:
            outputs[channel].write(data)
            outputs[channel].flush()
        elif channel == _STATUS and data:
            ending = json.loads(data)
            causes = ending.get("details", {}).get("causes", [])
            codes = [int(c["message"]) for c in causes if c.get("reason") == "ExitCode"]
            return next(iter(codes), int(ending.get("status") != "Success"))

"""Joins this computer's terminal, or its standard streams, to a shell's pod."""

import contextlib
import fcntl
import json
import os
import select
import socket
import struct
import sys
import termios
import threading
import tty
from collections.abc import Iterator

from zerolab.kube import Kube, Process
from zerolab.lab.stack import SHARED
from zerolab.training.contract.session import SSH_PORT

_ENTER = ["env", f"--chdir={SHARED}", "python3", "-m", "zerolab.training.interactive.enter"]
_PING_S = 20
_STDOUT, _STDERR, _STATUS, _RESIZE = 1, 2, 3, 4


def enter(kube: Kube, namespace: str, pod: str, command: str | None) -> int:
    """Bash in that pod, on this terminal unless there is a command. Returns its exit status."""
    if command is not None:
        with kube.execute(namespace, pod, [*_ENTER, command], stdin=False) as process:
            return _relay(process, None)
    with kube.execute(namespace, pod, _ENTER, tty=True) as process, _raw(sys.stdin.fileno()):
        return _relay(process, sys.stdin.fileno())


def carry_ssh(kube: Kube, namespace: str, pod: str) -> None:
    """As `ssh`'s ProxyCommand, until either side ends."""

    def send() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(sys.stdin.fileno(), 2**16):
                far.sendall(data)
        with contextlib.suppress(OSError):
            far.shutdown(socket.SHUT_RDWR)

    with contextlib.closing(kube.forward(namespace, pod, SSH_PORT)) as far:
        threading.Thread(target=send, daemon=True).start()
        with contextlib.suppress(OSError):
            while data := far.recv(2**16):
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()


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
                raise EOFError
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

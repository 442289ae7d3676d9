"""Whether anyone uses this pod, or anything works in it."""

import contextlib
import os
import time
from pathlib import Path

import psutil

# For each second. An editor that is only connected stays below the last.
_BUSY = {"cpu_s": 0.1, "network_bytes": 100_000, "ssh_bytes": 100}


def terminals() -> list[Path]:
    return list(Path("/dev/pts").glob("[0-9]*"))


def last_key() -> float:
    """As `w` finds it: a terminal is read when someone types."""
    times = [0.0]
    for terminal in terminals():
        with contextlib.suppress(OSError):
            times.append(terminal.stat().st_atime)
    return max(times)


def tell_terminals(text: str) -> None:
    for terminal in terminals():
        flags = os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK
        with contextlib.suppress(OSError), open(os.open(terminal, flags), "wb", 0) as stream:
            stream.write(f"\r\n\azerolab: {text}.\r\n".encode())


class Load:
    def __init__(self) -> None:
        self._at, self._counts = time.monotonic(), self._count(0)

    def was_busy(self, ssh_bytes: int) -> bool:
        """Since the last call."""
        now, counts = time.monotonic(), self._count(ssh_bytes)
        rates = {key: (counts[key] - self._counts[key]) / (now - self._at) for key in _BUSY}
        self._at, self._counts = now, counts
        return any(rates[key] > least for key, least in _BUSY.items())

    def _count(self, ssh_bytes: int) -> dict[str, float]:
        # With the time of their children that have ended, as those of a build do.
        times = (each.info["cpu_times"] for each in psutil.process_iter(["cpu_times"]))
        links = psutil.net_io_counters(pernic=True).values()
        return {
            "cpu_s": sum(sum(each[:4]) for each in times if each),
            "network_bytes": sum(link.bytes_recv + link.bytes_sent for link in links),
            "ssh_bytes": ssh_bytes,
        }

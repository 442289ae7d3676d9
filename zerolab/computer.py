"""The cores, memory and GPUs that this process may use. Needs no torch."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

from zerolab.errors import UnreachableError
from zerolab.lab.cards import Card, described_card, usable_bytes
from zerolab.lab.units import MIB
from zerolab.plan.cluster.computer import Computer

_QUERY = (
    "--query-gpu=index,uuid,name,memory.total,memory.free,compute_cap",
    "--format=csv,noheader,nounits",
)
_QUERY_TIMEOUT_S = 30
# A container's limit, on cgroup v2 and v1.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def inspect_computer() -> Computer:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    cards, notes, shares = _cards()
    return Computer(cores, _memory_bytes(), tuple(cards), tuple(notes), min(shares, default=1))


def _memory_bytes() -> int:
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or `max`
            sizes.append(int(Path(file).read_text()))
    return min(sizes)


def _cards() -> tuple[list[Card], list[str], list[float]]:
    """The usable cards with their free memory, notes about the others, and the free shares."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1") or not (program := shutil.which("nvidia-smi")):
        return [], [], []
    try:
        answer = subprocess.run(
            [program, *_QUERY],
            capture_output=True,
            text=True,
            check=False,
            timeout=_QUERY_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        message = f"nvidia-smi did not answer within {_QUERY_TIMEOUT_S} s"
        raise UnreachableError(message, "for the CPU alone, set CUDA_VISIBLE_DEVICES=-1") from None
    if answer.returncode:
        cause = (answer.stdout + answer.stderr).strip().partition("\n")[0]
        return [], [f"No GPU is used, since nvidia-smi failed: {cause}"], []
    cards, notes, shares = [], [], []
    for line in answer.stdout.splitlines():
        index, uuid, name, total_mib, free_mib, capability = map(str.strip, line.split(","))
        if visible is not None and not _is_listed(visible, index, uuid):
            continue
        if not (total_mib.isdecimal() and free_mib.isdecimal()):
            notes.append(f"{name} is not used, since nvidia-smi does not give its memory.")
            continue
        memory_bytes = min(usable_bytes(int(total_mib) * MIB), int(free_mib) * MIB)
        card = described_card(name, round(float(capability) * 10), memory_bytes)
        if card.since_turing:
            cards.append(card)
            shares.append(int(free_mib) / int(total_mib))
        else:
            notes.append(f"{name} is not used, since CUDA 13 needs Turing or newer.")
    return cards, notes, shares


def _is_listed(visible: str, index: str, uuid: str) -> bool:
    """CUDA_VISIBLE_DEVICES has indexes, or the beginnings of UUIDs."""
    entries = [entry.strip() for entry in visible.split(",")]
    return index in entries or any(e.startswith("GPU-") and uuid.startswith(e) for e in entries)

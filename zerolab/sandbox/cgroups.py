"""The sandbox's own cgroups, v1 or v2. They hold all its processes; kubelet sees no others."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

from zerolab.errors import ZerolabError

ROOT = Path("/sys/fs/cgroup")
_SUPERVISOR = "supervisor"


def _is_v2() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def launcher(name: str) -> list[str]:
    """What to put before the command that will call `claim`."""
    if _is_v2() and Path("/run/systemd/system").is_dir():
        # systemd owns the v2 tree, and hands over a part with all controllers only if asked.
        return [
            "systemd-run",
            "--quiet",
            "--scope",
            "--collect",
            "-pDelegate=yes",
            f"--unit={name}",
        ]
    return []


def claim(name: str) -> list[Path]:
    """Makes a group in every hierarchy, and moves this process into a leaf of each."""
    groups = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if _is_v2():
            # A v2 group with processes cannot pass controllers down, so the caller's is no use.
            if not controllers:
                groups.append(ROOT / (path[1:] if path.endswith(f"/{name}.scope") else name))
        elif (mount := ROOT / (controllers.removeprefix("name=") or "unified")).is_dir():
            groups.append(mount / path[1:] / name)  # limits on the caller still apply
    for group in groups:
        make(group)
        make(group / _SUPERVISOR)
        (group / _SUPERVISOR / "cgroup.procs").write_text("0")
        if _is_v2():
            available = (group / "cgroup.controllers").read_text().split()
            (group / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in available))
    return groups


def make(group: Path) -> None:
    group.mkdir(exist_ok=True)
    if not _is_v2() and (group / "cpuset.cpus").exists():
        for file in "cpuset.cpus", "cpuset.mems":  # an empty v1 cpuset takes no process
            (group / file).write_text((group.parent / file).read_text())


def processes(group: Path) -> list[int]:
    found = []
    for folder, _, _ in os.walk(group):
        with contextlib.suppress(OSError):
            found += [int(pid) for pid in Path(folder, "cgroup.procs").read_text().split()]
    return [pid for pid in found if pid]  # 0 is one outside this pid namespace


def supervisor_process(groups: list[Path]) -> int | None:
    return next((pid for group in groups for pid in processes(group / _SUPERVISOR)), None)


def thaw_killed(groups: list[Path]) -> None:
    """On v1 a frozen process cannot die. runc freezes a container for a moment, and a machine that
    powers off just then would leave it so, and never end."""
    for folder in (Path(folder) for group in groups for folder, _, _ in os.walk(group)):
        with contextlib.suppress(OSError):
            state = folder / "freezer.state"
            if state.read_text() != "THAWED\n" and any(map(_is_killed, processes(folder))):
                state.write_text("THAWED")


def _is_killed(pid: int) -> bool:
    masks = re.findall(r"(?:Sig|Shd)Pnd:\s+(\w+)", Path(f"/proc/{pid}/status").read_text())
    return any(int(mask, 16) >> (signal.SIGKILL - 1) & 1 for mask in masks)


def destroy(groups: list[Path], timeout_s: float = 60) -> None:
    """Kills what runs in the groups, and removes them."""
    deadline = time.monotonic() + timeout_s
    while left := [group for group in groups if group.exists()]:
        if time.monotonic() > deadline:
            raise ZerolabError(f"could not remove {left[0]}", "a process in it is stuck; try again")
        for group in left:
            for pid in processes(group):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            for folder, _, _ in os.walk(group, topdown=False):
                with contextlib.suppress(OSError):
                    Path(folder).rmdir()
        thaw_killed(left)
        time.sleep(0.1)

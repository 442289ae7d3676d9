"""Shells and notebooks: queued jobs that people enter, leave and enter again."""

import re
import shlex
import sys
from dataclasses import dataclass

from zerolab.errors import ZerolabError
from zerolab.jobs.backends.base import Backend
from zerolab.jobs.backends.cluster.connect import named
from zerolab.jobs.submissions import Ref, submitted_job
from zerolab.lab.stack import Stack
from zerolab.lab.units import format_duration
from zerolab.plan.fit.reservation import Wish, reserve
from zerolab.plan.run_file import Limits, hardware_for
from zerolab.training.contract.folder import READY_FILE
from zerolab.training.contract.jobs import Shell
from zerolab.training.contract.session import Session
from zerolab.training.contract.spec import Contract

_COMMAND_S, _SESSION_S, _IDLE_S = 3600, 8 * 3600, 1800
_LEAST_IDLE_S = 10


@dataclass(frozen=True)
class Asked:
    """The command's options. None takes the default, or what an open one has."""

    gpus: int | None = None
    time_s: int | None = None
    idle_s: int | None = None
    notebook: bool = False
    stays: bool = False
    for_a_command: bool = False

    def is_met_by(self, job: Shell) -> bool:
        gpus = job.workers * (job.accelerator == "gpu")
        pairs = (self.gpus, gpus), (self.time_s, job.time_limit_s), (self.idle_s, job.idle_s)
        is_alike = all(asked in (None, has) for asked, has in pairs)
        return is_alike and job.notebook == self.notebook


def plan_shell(limits: Limits, user: str, asked: Asked) -> Contract[Shell]:
    lab = limits.lab
    hardware = hardware_for(user, lab)
    has_gpus = hardware.gpus > 0
    if asked.gpus is not None and bool(asked.gpus) != has_gpus:
        why = "every worker of this lab has a GPU" if has_gpus else "this lab has no GPUs"
        raise ZerolabError(f"--gpus {asked.gpus}: {why}", "leave the option out")
    if asked.idle_s and asked.idle_s < _LEAST_IDLE_S:
        message = f"--idle: {asked.idle_s}s is too short to open it in"
        raise ZerolabError(message, f"use at least {_LEAST_IDLE_S}s")
    usual_s = _COMMAND_S if asked.for_a_command else _SESSION_S
    time_s = asked.time_s or min(usual_s, (lab.queue and lab.queue.time_limit_s) or usual_s)
    wish = Wish(asked.gpus or 1, time=format_duration(time_s))
    job = Shell(
        **reserve("notebook" if asked.notebook else "shell", wish, hardware).envelope,
        notebook=asked.notebook,
        idle_s=None if asked.for_a_command else asked.idle_s or _IDLE_S,
        stays=asked.stays,
    )
    return Contract(job, {})


def open_ones(backend: Backend) -> list[tuple[Ref, Shell]]:
    """The user's own that can be entered again, the newest first."""
    own = (ref for ref in backend.active() if ref.user == backend.user)
    return [
        (ref, job)
        for ref in sorted(own, key=lambda ref: ref.id, reverse=True)
        if isinstance(job := submitted_job(backend.files, ref), Shell) and job.idle_s
        if not backend.look(ref).ended
    ]


def session_of(backend: Backend, ref: Ref) -> Session:
    return Session.model_validate_json(backend.files.tail(f"{ref.folder}/{READY_FILE}") or "{}")


def ssh_entry(lab: str) -> tuple[str, str]:
    """A host's name, and its lines for ~/.ssh/config. They hold for every later shell too."""
    found = named(lab)
    name, file = found.name if isinstance(found, Stack) else found.lab, found.file
    host = f"zerolab-{re.sub(r'[^a-zA-Z0-9._-]', '-', name)}"
    command = [sys.executable, "-m", "zerolab", "shell", str(file.absolute()), "--stdio"]
    if not all(word.isprintable() for word in command):
        raise ZerolabError(f"ssh cannot name {file}", "move it to a path without line breaks")
    lines = (
        f"ProxyCommand {shlex.join(command).replace('%', '%%')}",
        "User zerolab",
        "# Each pod has a key of its own, and the lab's certificate has vouched for the way to it.",
        "StrictHostKeyChecking no",
        "UserKnownHostsFile /dev/null",
        "LogLevel ERROR",
        "ServerAliveInterval 30",
    )
    return host, "\n  ".join([f"Host {host}", *lines])

"""What `STACK RUN` on a command line refers to. A run file may stand for both."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from zerolab.errors import UsageError
from zerolab.jobs.backends.base import Backend
from zerolab.jobs.backends.cluster import connect, submit
from zerolab.jobs.backends.cluster.backend import open_cluster
from zerolab.jobs.backends.local import process
from zerolab.jobs.backends.local.backend import LocalBackend
from zerolab.jobs.submissions import Ref
from zerolab.kube import Kube
from zerolab.lab.access_file import in_force, only_lab
from zerolab.lab.run_file import RunFile, is_run_file
from zerolab.lab.stack import Stack, current_project, find_stack, stack_named
from zerolab.training.contract.spec import Contract

_RUNS = "runs"


@dataclass(frozen=True)
class Target:
    lab: str | None
    """A stack or a member's kubeconfig, as it was typed. None means this computer."""
    which: str | None
    """A run, a submission's id or a folder."""
    file: Stack | None = None
    """The run file, or with `--here` the stack, if one was named."""
    output: Path | None = None

    @property
    def run(self) -> str:
        """`which`, for a command that cannot do without it."""
        if self.which is None:
            raise UsageError("no run is named", "give a run file, or a stack and one of its runs")
        return self.which

    @property
    def runs_folder(self) -> Path:
        """Where submissions on this computer are."""
        if self.output:
            return self.output.absolute()
        if self.file:
            return self.file.project / _RUNS
        return Path(_RUNS).absolute() if Path(_RUNS).is_dir() else current_project() / _RUNS

    @cached_property
    def kube(self) -> Kube:
        assert self.lab is not None
        return connect.reach(self.lab)

    def start(self, contract: Contract, paths: dict[str, Any]) -> Ref:
        """A job whose inputs are in place. `paths` are fields of its `Submission`.

        On this computer, nothing runs before `process.run_here`.
        """
        if self.lab is None:
            process.require_extra("running that")
            return process.prepare_job(contract, self.runs_folder, paths)
        limits = submit.read_limits(self.kube)
        return submit.submit_job(self.kube, self.lab, contract, limits, lambda _: paths)

    @contextlib.contextmanager
    def open(self) -> Iterator[Backend]:
        if self.lab is None:
            yield LocalBackend(self.runs_folder)
        else:
            with open_cluster(self.kube) as backend:
                yield backend


def find_target(
    first: str | None, second: str | None, here: bool = False, output: Path | None = None
) -> Target:
    """`first` and `second` are the arguments, of which `--here` needs neither."""
    if output and not here:
        raise UsageError("--output needs --here")
    if first and is_run_file(first):
        return run_file_target(first, None, here, output, second)
    if second and is_run_file(second):
        return run_file_target(second, first, here, output)
    if not here:
        return Target(first or _implied_lab(), second)
    if first and (second or stack_named(first).file.is_file() or Path(first).is_file()):
        return Target(None, second, find_stack(first), output)
    return Target(None, first, None, output)


def find_targets(words: list[str], here: bool) -> list[Target]:
    """For a command that takes several runs, which stand where `find_target` has one."""
    if len(words) < 2:
        return [find_target(words[0] if words else None, None, here)]
    first, *others = words
    is_stack = stack_named(first).file.is_file() or Path(first).is_file()
    if not is_run_file(first) and (is_stack or not here):
        return [find_target(first, other, here) for other in others]
    if is_run_file(first) and not any(map(is_run_file, others)):
        return [find_target(first, other, here) for other in others]
    return [find_target(word, None, here) for word in words]


def run_file_target(
    path: str | Path, lab: str | None, here: bool, output: Path | None, which: str | None = None
) -> Target:
    name = RunFile.at(path).read()[0]
    lab = None if here else lab or _implied_lab()
    return Target(lab, which or name, RunFile.at(path, lab), output)


def _implied_lab() -> str:
    try:
        return only_lab()
    except UsageError as error:
        if in_force():
            raise
        raise UsageError(error.message, f"add --here for this computer; or {error.fix}") from None

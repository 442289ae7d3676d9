"""Where a lab's files are."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from zerolab.errors import UsageError
from zerolab.lab.problems import RunPath, suggest

SHARED = "/shared"
"""Where pods see the lab's storage."""


@dataclass(frozen=True)
class Stack:
    name: str
    file: Path
    project: Path
    """The folder that holds `stacks/`, or the stack file's own if it lies elsewhere."""

    @property
    def lock_file(self) -> Path:
        return self.file.with_name(f"{self.name}.lock.json")

    @property
    def sandbox_dir(self) -> Path:
        return self.project / ".zerolab" / "sandbox" / self.name

    @property
    def label(self) -> str:
        """The file, as messages name it."""
        here = Path.cwd()
        return str(self.file.relative_to(here) if self.file.is_relative_to(here) else self.file)

    def run_path(self, name: str) -> RunPath:
        return RunPath(name)

    def local_path(self, written: str) -> Path:
        """A path from the lab file. Relative ones start at the project's folder."""
        return self.project / os.path.expanduser(written)


def current_project() -> Path:
    folder = Path.cwd()
    return next((p for p in (folder, *folder.parents) if (p / "Pulumi.yaml").is_file()), folder)


def stack_named(name: str) -> Stack:
    """The stack of that name in the current project, whether or not its file exists."""
    project = current_project()
    return Stack(name, project / "stacks" / f"Pulumi.{name}.yaml", project)


def _stack_name(file: Path) -> str:
    return re.sub(r"^Pulumi\.", "", file.stem)


def _stack_names() -> list[str]:
    return sorted(map(_stack_name, current_project().glob("stacks/Pulumi.*.yaml")))


def all_stacks() -> list[Stack]:
    if not (names := _stack_names()):
        raise UsageError(f"{current_project()} has no stack files", "run this in a lab's project")
    return list(map(stack_named, names))


def find_stack(name_or_path: str) -> Stack:
    """STACK on the command line: a stack's name, or its file's path."""
    stack = stack_named(name_or_path)
    if stack.file.is_file():
        return stack
    file = Path(name_or_path).resolve()
    if file.is_file():
        folder = file.parent.parent if file.parent.name == "stacks" else file.parent
        return Stack(_stack_name(file), file, folder)
    names = _stack_names()
    raise UsageError(
        f"there is no stack file {stack.file}, and no file {name_or_path}",
        suggest(name_or_path, names) if names else "start a project with `zerolab init DIR`",
    )

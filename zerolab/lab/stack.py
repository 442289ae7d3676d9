"""Where a lab's files are."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from zerolab.errors import UsageError
from zerolab.lab.problems import suggest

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

    def local_path(self, written: str) -> Path:
        """A path from the lab file. Relative ones start at the project's folder."""
        return self.project / os.path.expanduser(written)


def _project_around(folder: Path) -> Path:
    return next((p for p in (folder, *folder.parents) if (p / "Pulumi.yaml").is_file()), folder)


def stack_named(name: str) -> Stack:
    """The stack of that name in the current project, whether or not its file exists."""
    project = _project_around(Path.cwd())
    return Stack(name, project / "stacks" / f"Pulumi.{name}.yaml", project)


def _stack_name(file: Path) -> str:
    return re.sub(r"^Pulumi\.", "", file.stem)


def find_stack(name_or_path: str) -> Stack:
    """STACK on the command line: a stack's name, or its file's path."""
    stack = stack_named(name_or_path)
    if stack.file.is_file():
        return stack
    file = Path(name_or_path).resolve()
    if file.is_file():
        folder = file.parent.parent if file.parent.name == "stacks" else file.parent
        return Stack(_stack_name(file), file, folder)
    names = sorted(map(_stack_name, (stack.project / "stacks").glob("Pulumi.*.yaml")))
    raise UsageError(
        f"there is no stack file {stack.file}, and no file {name_or_path}",
        suggest(name_or_path, names) if names else "start a project with `zerolab init DIR`",
    )

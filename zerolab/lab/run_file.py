"""A file that holds the keys of one run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from zerolab.errors import UsageError
from zerolab.lab.access_file import labs_in
from zerolab.lab.document import Document, read_document
from zerolab.lab.fields import name_like
from zerolab.lab.problems import RunPath
from zerolab.lab.stack import Stack

NAME_KEY = "name"
# With a program's and JSON's, so that a command says what is wrong with such a file.
_SUFFIXES = (".yaml", ".yml", ".json", ".py")
_LAB_FILE_KEYS = {"config", "zerolab:lab"}


@dataclass(frozen=True)
class RunFile(Stack):
    """Stands in for the stack file. Its `name` is the lab's, and paths start at its own folder."""

    @classmethod
    def at(cls, path: str | Path, lab: str | None = None) -> Self:
        file = Path(path).expanduser().absolute()
        return cls(lab or "", file, file.parent)

    @property
    def lock_file(self) -> Path:
        return self.file.with_suffix(".lock.json")

    def run_path(self, name: str) -> RunPath:
        return RunPath(name, in_lab_file=False)

    def read(self) -> tuple[str, dict[str, Any], Document]:
        """Returns the run's name, its other keys, and the document that has their lines."""
        if self.file.suffix == ".py":
            raise UsageError(
                f"{self.label} is a program, and a run file is needed",
                f"write `script: {self.file.name}` in a run.yaml beside it, and name that",
            )
        document = read_document(self.file)
        if not isinstance(run := document.data, dict) or {"config", "runs"} & run.keys():
            raise UsageError(
                f"{self.label} does not hold one run",
                "write the run's keys at the left margin: `model: ...`, `data: ...`, or "
                "`script: ...`",
            )
        given = None if run.get(NAME_KEY) is None else document.spellings.get((NAME_KEY,))
        keys = {k: value for k, value in run.items() if k != NAME_KEY or isinstance(value, dict)}
        return given or name_like(self.file.stem), keys, document


def is_run_file(word: str) -> bool:
    """Whether an argument names a run file, and not a stack's file or a member's kubeconfig."""
    file = Path(word).expanduser()
    if file.suffix.lower() not in _SUFFIXES or file.name.startswith("Pulumi.") or labs_in(file):
        return False
    data = read_document(file).data if file.suffix != ".py" and file.is_file() else None
    return not (isinstance(data, dict) and _LAB_FILE_KEYS & data.keys())

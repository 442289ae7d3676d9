"""What is wrong with a lab, in the form in which every command and Pulumi report it."""

from collections.abc import Sequence
from dataclasses import dataclass

from zerolab.errors import ZerolabError
from zerolab.training.errors import BadValueError, either, suggest

__all__ = ["BadValueError", "InvalidLabError", "Problem", "RunPath", "either", "suggest"]


@dataclass(frozen=True)
class RunPath:
    """Where a run's keys stand, so that a message names them as the user's file has them."""

    name: str
    in_lab_file: bool = True
    """A lab file has them under `runs.<name>`, and a run file at the left margin."""
    written_as: str | None = None
    """The run that has the keys, if this is one of its sweep."""

    def __str__(self) -> str:
        return f"runs.{self.written_as or self.name}" if self.in_lab_file else "the run"

    def key(self, key: str) -> str:
        return f"{self}.{key}" if self.in_lab_file else key

    def note(self, text: str) -> str:
        return f"{self}: {text}" if self.in_lab_file else text


@dataclass(frozen=True)
class Problem:
    path: str
    """The key, such as `runs.chat.global_batch`."""
    message: str
    fix: str
    line: int | None = None

    def __str__(self) -> str:
        place = f"{self.path} (line {self.line})" if self.line else self.path
        return f"  {place}: {self.message}\n{self.fix}".replace("\n", "\n    ")


class InvalidLabError(ZerolabError):
    def __init__(self, source: str, problems: Sequence[Problem]) -> None:
        count = f"{len(problems)} problem{'' if len(problems) == 1 else 's'}"
        super().__init__("\n\n".join([f"{source} has {count}", *map(str, problems)]))
        self.problems = problems

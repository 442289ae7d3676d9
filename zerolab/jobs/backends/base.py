"""What commands ask about submissions, wherever those run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from zerolab.errors import UsageError
from zerolab.jobs.storage.files import Files
from zerolab.jobs.submissions import Ref, State, user_of
from zerolab.lab.problems import suggest


@dataclass
class Backend(ABC):
    files: Files
    root: str
    """The folder that holds `<run>/<submission>/`."""

    @property
    @abstractmethod
    def user(self) -> str:
        """Who is asking."""

    @abstractmethod
    def look(self, ref: Ref) -> State: ...

    @abstractmethod
    def stop(self, ref: Ref) -> State:
        """Raises if the submission has ended. Its folder stays, with its checkpoints."""

    @abstractmethod
    def active(self) -> list[Ref]:
        """The submissions that run or wait."""

    @abstractmethod
    def model_folder(self, which: str) -> str | None:
        """The path, if `which` names a model's folder and not a run."""

    def submissions(self, which: str | None) -> list[Ref]:
        """Those of a run, or the one with that id, or all. Oldest first."""
        refs = sorted(self._all(), key=lambda ref: ref.id)
        found = [ref for ref in refs if which in (None, ref.run, ref.id)]
        if which and not found:
            names = [*dict.fromkeys(ref.run for ref in refs), *(ref.id for ref in refs[-3:])]
            fix = suggest(which, names) if names else "start a run with `zerolab train`"
            message = f"{which} is neither a submitted run nor a submission in {self.root}"
            raise UsageError(message, fix)
        return found

    def newest(self, which: str | None) -> Ref:
        """Two people may use one name, so the user's own submissions come first."""
        if not (found := self.submissions(which)):
            raise UsageError(f"{self.root} has no submissions", "start a run with `zerolab train`")
        return next(filter(self.is_own, reversed(found)), found[-1])

    def is_own(self, ref: Ref) -> bool:
        return user_of(self.files, ref) == self.user

    def _all(self) -> list[Ref]:
        runs = self._folders(self.root) if self.files.stat(self.root) else []
        return [
            Ref(run, name, self.root)
            for run in runs
            for name in self._folders(f"{self.root}/{run}")
        ]

    def _folders(self, path: str) -> list[str]:
        return [entry.name for entry in self.files.listing(path) if entry.folder]

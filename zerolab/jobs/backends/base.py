"""What commands ask about submissions, wherever those run."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.storage.files import Files
from zerolab.jobs.submissions import Ref, State, has_unsaved_steps, submitted_run, user_of
from zerolab.lab.problems import either, suggest
from zerolab.training.contract.folder import PAUSE_FILE

SAVE_S = 600
_POLL_S = 0.5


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
        """Raises if nothing of it runs or waits. Its folder stays, with its checkpoints."""

    def ask_to_save(self, ref: Ref) -> bool:
        """Returns whether it will. It then makes no more steps."""
        self.files.write(f"{ref.folder}/{PAUSE_FILE}", "")
        return True

    def save_and_stop(self, ref: Ref, on_wait: Callable[[], object]) -> State:
        """A run that has not saved within `SAVE_S` keeps its last checkpoint."""
        # Also if it has just saved, or it would make more steps until its pods have gone.
        if (state := self.look(ref)).status == "running" and state.last and self.ask_to_save(ref):
            on_wait()
            deadline = time.monotonic() + SAVE_S
            while has_unsaved_steps(self.files, state) and time.monotonic() < deadline:
                time.sleep(_POLL_S)
                state = self.look(ref)
            if state.ended:
                return state
        return self.stop(ref)

    @abstractmethod
    def active(self) -> list[Ref]:
        """The submissions that run or wait."""

    @abstractmethod
    def model_folder(self, which: str) -> str | None:
        """The path, if `which` names a model's folder and not a run."""

    def submissions(self, which: str | None) -> list[Ref]:
        """Those of a run or of a sweep, or the one with that id, or all. Oldest first."""
        refs = sorted(self._all(), key=lambda ref: ref.id)
        found = [r for r in refs if which in (None, r.run, r.id) or self._is_in_sweep(r, which)]
        if which and not found:
            names = [*dict.fromkeys(ref.run for ref in refs), *(ref.id for ref in refs[-3:])]
            fix = suggest(which, names) if names else "start a run with `zerolab train`"
            message = f"{which} is neither a submitted run nor a submission in {self.root}"
            raise UsageError(message, fix)
        return found

    def _is_in_sweep(self, ref: Ref, which: str | None) -> bool:
        start, _, number = ref.run.rpartition("-")
        if not (which and number.isdecimal() and which.startswith(start)):
            return False
        return bool((submitted_run(self.files, ref).get("sweep") or {}).get("of") == which)

    def newest_of_each(self, which: str | None) -> list[Ref]:
        """One for each run of a sweep, and else one.

        Two people may use one name, so the user's own submissions come first.
        """
        if not (found := self.submissions(which)):
            raise UsageError(f"{self.root} has no submissions", "start a run with `zerolab train`")
        last = next(filter(self.is_own, reversed(found)), found[-1])
        if not self._is_in_sweep(last, which):
            return [last]
        user = user_of(self.files, last)
        own = (r for r in found if r.run != which and user_of(self.files, r) == user)
        return sorted({ref.run: ref for ref in own}.values(), key=lambda r: (len(r.run), r.run))

    def newest(self, which: str | None) -> Ref:
        newest, *others = self.newest_of_each(which)
        if others:
            names = either(ref.run for ref in (newest, *others))
            raise UsageError(f"{which} is a sweep", f"name one of its runs: {names}")
        return newest

    def is_own(self, ref: Ref) -> bool:
        return user_of(self.files, ref) == self.user

    def require_in_own_space(self, ref: Ref) -> None:
        """For a job that would read its contract, whose paths are those of its owner's pods."""
        if ref.user != self.user:
            raise ZerolabError(
                f"{ref.run} {ref.id} is in the space of {ref.user}",
                f"act as them, with a kubeconfig from `zerolab access STACK {ref.user}`",
            )

    @abstractmethod
    def _all(self) -> list[Ref]: ...

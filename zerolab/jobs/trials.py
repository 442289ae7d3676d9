"""Runs a variant of a run for a few steps, on the lab or on this computer."""

import contextlib
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from zerolab.errors import UnreachableError, ZerolabError
from zerolab.jobs import here, submissions
from zerolab.jobs.connect import connect
from zerolab.jobs.files import open_files
from zerolab.jobs.history import History, fetch_history, read_history
from zerolab.jobs.submissions import Ref, State
from zerolab.jobs.submit import POLL_S, follow, submit
from zerolab.jobs.transfer import Progress
from zerolab.lab.stack import Stack
from zerolab.plan.fit.runs import RunPlan
from zerolab.plan.planner import Plan
from zerolab.plan.variants import Variant

INTERRUPTED = "the bench was interrupted"
# For that long, NFS may go on saying that a file is not there.
_NFS_CACHE_S = 65


class _LeftRunningError(UnreachableError):
    """No further trial may start: it would not have the lab to itself."""


@dataclass(frozen=True)
class Outcome:
    variant: Variant
    status: str
    """`succeeded`, `failed`, `stopped` or `skipped`."""
    message: str = ""
    ref: Ref | None = None
    history: History | None = None
    """Only of one that succeeded."""


class Place(Protocol):
    def start(self, trial: RunPlan) -> Ref: ...
    def watch(self, ref: Ref) -> Generator[State, None, None]:
        """Until it has ended. Closing the generator before that stops the trial."""

    def history(self, ref: Ref) -> History: ...


@dataclass(frozen=True)
class Here:
    stack: Stack

    def start(self, trial: RunPlan) -> Ref:
        return here.prepare(self.stack, trial.contract, None, trial=True)

    def watch(self, ref: Ref) -> Generator[State, None, None]:
        return here.run_here(ref)

    def history(self, ref: Ref) -> History:
        return read_history(Path(ref.folder))


class OnLab:
    def __init__(self, stack: Stack, plan: Plan, run: str, progress: Progress) -> None:
        self._stack, self._plan, self._run, self._progress = stack, plan, run, progress
        self._kube = connect(stack)

    def start(self, trial: RunPlan) -> Ref:
        return submit(self._kube, self._stack, self._plan, self._run, self._progress, trial=trial)

    def watch(self, ref: Ref) -> Generator[State, None, None]:
        ended = False
        try:
            for state in follow(self._kube, ref):
                ended = state.ended
                yield state
        finally:
            if not ended:
                self._stop(ref)

    def history(self, ref: Ref) -> History:
        deadline = time.monotonic() + _NFS_CACHE_S
        with open_files(self._kube) as files:
            while True:
                history = fetch_history(files, ref)
                if _is_whole(history) or time.monotonic() > deadline:
                    return history
                time.sleep(POLL_S)

    def _stop(self, ref: Ref) -> None:
        try:
            with open_files(self._kube) as files:
                if not submissions.look(self._kube, files, ref).ended:
                    submissions.stop(self._kube, files, ref)
        except ZerolabError as error:
            raise _LeftRunningError(
                f"the trial {ref.id} may still be running: {error.message}",
                f"stop it with: zerolab stop {self._stack.name} {ref.id}",
            ) from None


def _is_whole(history: History) -> bool:
    if not (history.spans and history.memory):
        return False
    last = history.spans[-1].last
    return last.step == history.memory.step == last.total_steps


def run_trials(
    place: Place, run: str, variants: Sequence[Variant], show: Callable[[Variant, State], None]
) -> Iterator[Outcome]:
    """One after another. After Ctrl-C, the one in flight is `stopped` and the rest `skipped`."""
    started, over = False, ""
    for variant in variants:
        if variant.why_not or over:
            yield Outcome(variant, "skipped", variant.why_not or over)
            continue
        assert variant.planned
        ref = None
        try:
            ref = place.start(variant.planned)
            started = True
            with contextlib.closing(place.watch(ref)) as states:
                for state in states:
                    show(variant, state)
            history = place.history(ref) if state.status == "succeeded" else None
            outcome = Outcome(variant, state.status, state.message, ref, history)
        except KeyboardInterrupt:
            outcome, over = Outcome(variant, "stopped", INTERRUPTED, ref), INTERRUPTED
        except _LeftRunningError as error:
            outcome = Outcome(variant, "failed", str(error), ref)
            over = "an earlier trial may still be running"
        except ZerolabError as error:
            # Checks of the data and the model name keys, which the lab file has under the run.
            keys = f"runs.{variant.planned.contract.run.name}.", f"runs.{run}."
            refusal = ZerolabError(error.message.replace(*keys), error.fix.replace(*keys))
            refusal.exit_code = error.exit_code
            if not started:  # bad data, or a lab that is busy or not deployed: the same for all
                raise refusal from None
            outcome = Outcome(variant, "failed", str(refusal), ref)
        yield outcome

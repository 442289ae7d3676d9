"""Runs a variant of a run for a few steps, on the lab or on this computer."""

import contextlib
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

from zerolab.errors import UnreachableError, ZerolabError
from zerolab.jobs.backends.cluster.submit import POLL_S, follow
from zerolab.jobs.backends.local.process import run_here
from zerolab.jobs.history import History, fetch_history
from zerolab.jobs.planned import PlannedRun
from zerolab.jobs.storage.transfer import Progress
from zerolab.jobs.submissions import Ref, State
from zerolab.plan.fit.runs import RunPlan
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


class Trials:
    def __init__(self, planned: PlannedRun, progress: Progress) -> None:
        self._planned, self._target, self._progress = planned, planned.target, progress

    def start(self, trial: RunPlan) -> Ref:
        return self._planned.start(self._progress, trial=trial)

    def watch(self, ref: Ref) -> Generator[State, None, None]:
        """Until the trial has ended. Closing the generator before that stops it."""
        if self._target.lab is None:
            yield from run_here(ref)
            return
        ended = False
        try:
            for state in follow(self._target.kube, ref):
                ended = state.ended
                yield state
        finally:
            if not ended:
                self._stop(ref)

    def history(self, ref: Ref) -> History:
        deadline = time.monotonic() + _NFS_CACHE_S
        with self._target.open() as backend:
            while True:
                history = fetch_history(backend.files, ref)
                if _is_whole(history) or time.monotonic() > deadline:
                    return history
                time.sleep(POLL_S)

    def _stop(self, ref: Ref) -> None:
        try:
            with self._target.open() as backend:
                if not backend.look(ref).ended:
                    backend.stop(ref)
        except ZerolabError as error:
            raise _LeftRunningError(
                f"the trial {ref.id} may still be running: {error.message}",
                f"stop it with: zerolab stop {self._target.lab} {ref.id}",
            ) from None


def _is_whole(history: History) -> bool:
    if not (history.spans and history.memory):
        return False
    last = history.spans[-1].last
    return last.step == history.memory.step == last.total_steps


def run_trials(
    trials: Trials, variants: Sequence[Variant], show: Callable[[Variant, State], None]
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
            ref = trials.start(variant.planned)
            started = True
            with contextlib.closing(trials.watch(ref)) as states:
                for state in states:
                    show(variant, state)
            history = trials.history(ref) if state.status == "succeeded" else None
            outcome = Outcome(variant, state.status, state.message, ref, history)
        except KeyboardInterrupt:
            outcome, over = Outcome(variant, "stopped", INTERRUPTED, ref), INTERRUPTED
        except _LeftRunningError as error:
            outcome = Outcome(variant, "failed", str(error), ref)
            over = "an earlier trial may still be running"
        except ZerolabError as error:
            if not started:  # bad data, or a lab that is busy or not deployed: the same for all
                raise
            outcome = Outcome(variant, "failed", str(error), ref)
        yield outcome

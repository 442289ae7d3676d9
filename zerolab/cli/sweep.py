"""What `train` and `submit` do with the runs of a sweep."""

from typing import TYPE_CHECKING, NoReturn

import typer

from zerolab.cli.following import DETACHED, find_resumed, follow_to_end, print_notes, start
from zerolab.cli.output import err, loss_text, out, print_json, print_table, table
from zerolab.errors import UsageError

if TYPE_CHECKING:
    from zerolab.jobs.planned import PlannedRun
    from zerolab.jobs.submissions import Ref, State


def run_sweep(
    runs: "list[PlannedRun]", resume: bool, resume_from: str | None, detach: bool, as_json: bool
) -> NoReturn:
    """A lab's queue gets all of them at once. Without one, each starts when the last has ended."""
    target = runs[0].target
    if resume_from:
        raise UsageError(
            "--resume-from is for one run", f"name one of the sweep, like {runs[0].name}"
        )
    has_queue = target.lab is not None and bool(runs[0].run.request.hardware.lab.queue)
    if detach and not has_queue:
        raise UsageError("without a queue, a sweep's runs cannot wait", "leave out --detach")
    print_notes(list(dict.fromkeys(note for planned in runs for note in planned.notes)))
    states: dict[str, State] = {}
    waiting = [found for planned in runs if (found := _to_start(planned, resume, states))]
    queued = [start(*each, detach) for each in waiting] if has_queue else []
    if queued:
        with target.open() as backend:
            states |= {ref.run: backend.look(ref) for ref in queued}
    for number, each in enumerate(waiting) if not detach else ():
        ref = queued[number] if queued else start(*each, detach)
        err.print(f"{ref.run}: {each[0].run.contract.run.sweep}")
        states[ref.run] = state = follow_to_end(target, ref)
        if not state.ended or (state.status == "stopped" and not queued):
            break
    _conclude(runs, states, detach, as_json)


def _to_start(
    planned: "PlannedRun", resume: bool, states: "dict[str, State]"
) -> "tuple[PlannedRun, Ref | None] | None":
    """One that has done all its steps goes into `states` instead."""
    from zerolab.jobs.resume import AllDoneError, NothingToResumeError

    with planned.target.open() as backend:
        if not (resume and any(ref.run == planned.name for ref in backend.submissions(None))):
            return planned, None
        try:
            return find_resumed(planned, planned.name)
        except NothingToResumeError:
            return planned, None
        except AllDoneError:
            states[planned.name] = backend.look(backend.newest(planned.name))
            return None


def _conclude(
    runs: "list[PlannedRun]", states: "dict[str, State]", detach: bool, as_json: bool
) -> NoReturn:
    from zerolab.jobs.submissions import OPEN
    from zerolab.report.comparable import why_losses_differ

    sweeps = {planned.name: planned.run.contract.run.sweep for planned in runs}
    states = {name: states[name] for name in sweeps if name in states}
    statuses = {state.status for state in states.values()}
    status = next(s for s in (*OPEN, "stopped", "failed", "succeeded") if s in statuses)
    losses = {
        name: state.held_out_loss
        for name, state in states.items()
        if state.status == "succeeded" and state.held_out_loss is not None
    }
    trained = [planned.run.training for planned in runs if planned.name in losses]
    caveat = why_losses_differ(trained)
    best = None if caveat else min(losses, key=losses.__getitem__, default=None)
    if as_json:
        each = [{**s.as_json(), "sweep": (c := sweeps[n]) and c.values} for n, s in states.items()]
        print_json({"status": status, "run": runs[0].target.run, "runs": each, "best": best})
    else:
        rows = table("Run", "Values", "Status", "Loss", "Held-out", "")
        for name, state in states.items():
            remark = "the lowest" if name == best else state.message.partition("\n")[0]
            held_out = loss_text({"loss": state.held_out_loss})
            rows.add_row(
                name, str(sweeps[name]), state.status, loss_text(state.last), held_out, remark
            )
        print_table(rows)
        if caveat:
            out.print(caveat)
        out.print(f"`zerolab report` on {runs[0].target.run} draws them together.")
    if status in OPEN:
        raise typer.Exit(0 if detach else DETACHED)
    raise typer.Exit(int(status != "succeeded"))

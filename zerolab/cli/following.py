"""What `train` and `submit` share: starting a run, following it, and saying how it ended."""

import contextlib
import shlex
import signal
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from zerolab.cli.output import duration, err, loss_text, out, print_json, transfer_progress
from zerolab.training.contract.jobs import Priority

if TYPE_CHECKING:
    from zerolab.jobs.planned import PlannedRun
    from zerolab.jobs.submissions import Ref, State
    from zerolab.kube import Kube

DETACHED = 130
_LINE_EVERY_S = 5

DetachOption = Annotated[bool, typer.Option("--detach", help="Submit, and do not wait.")]
ResumeOption = Annotated[
    bool, typer.Option("--resume", help="Go on from the run's newest checkpoint.")
]
ResumeFromOption = Annotated[
    str | None, typer.Option(metavar="ID", help="The same, from that submission or another run.")
]
PriorityOption = Annotated[Priority | None, typer.Option(help="In place of the run's own.")]


def start_and_follow(
    planned: "PlannedRun", origin: str | None, detach: bool, as_json: bool
) -> NoReturn:
    """`origin` is the run or the submission to resume."""
    target = planned.target
    print_notes(planned.notes)
    planned, resumes = find_resumed(planned, origin)
    with transfer_progress() as progress:
        ref = planned.start(progress, resumes)
    if target.lab is None:
        conclude(_watch_here(ref), None, as_json)
    err.print(
        f"Submitted {ref.run} as {ref.id}." + ("" if detach else " Ctrl-C leaves it running.")
    )
    conclude(watch(target.kube, ref, detach), target.lab, as_json, detach)


def print_notes(notes: list[str]) -> None:
    for note in notes:
        err.print(f"Note: {note}")


def find_resumed(planned: "PlannedRun", origin: str | None) -> "tuple[PlannedRun, Ref | None]":
    """Also returns the run with the settings that it takes over."""
    from zerolab.jobs.resume import find_origin

    if not origin:
        return planned, None
    written = planned.run.request.run.model_fields_set
    with planned.target.open() as backend:
        found = find_origin(backend, planned.run.contract, origin, planned.written_in, written)
    err.print(f"Resuming {found.ref.run} {found.ref.id} after step {found.step}.")
    if kept := [f"{key}: {value}" for key, value in found.settings.items()]:
        err.print(f"It keeps {' and '.join(kept)}.")
    return planned.with_settings(found.settings), found.ref


def _watch_here(ref: "Ref") -> "State":
    from zerolab.jobs.backends.local.process import run_here, state_here

    err.print(f"Training {ref.run} on this computer, in {ref.folder}")
    # Ray is in a session of its own, and must not outlive this command.
    for ending in signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(run_here(ref)) as states:
        show(states)
    return state_here(ref)


def watch(kube: "Kube", ref: "Ref", detach: bool) -> "State":
    from zerolab.jobs.backends.cluster.submit import follow
    from zerolab.jobs.submissions import State

    seen = [State(ref, "starting", "", [])]
    if not detach:
        with contextlib.suppress(KeyboardInterrupt):
            show(follow(kube, ref), seen)
    return seen[0]


def conclude(state: "State", lab: str | None, as_json: bool, detach: bool = False) -> NoReturn:
    """`lab` is None for a run on this computer."""
    report, word = state.as_json(), shlex.quote(lab or "")
    steps = f" after {report['steps']} steps" if state.last else ""
    print_notes([f"{line}." for line in state.stepped_down])
    if as_json:
        print_json(report)
    elif state.status == "succeeded":
        if state.last:
            out.print(f"Succeeded{steps}, with loss {report['loss'] or 0:.4f}.")
            if state.data:
                out.print(f"Data: {state.data}.")
            out.print(f"Model: {report['model_path']}\nMetrics: {report['metrics_path']}")
        else:
            out.print(f"Succeeded.\nOutput: {report['model_path']}")
        if lab:
            what = "the model" if state.last else "it"
            out.print(f"To copy {what} here: zerolab get {word} {report['model_path']}")
    elif state.ended:
        out.print(f"{state.status.capitalize()}{steps}. {state.message}")
        out.print(f"Log: {f'zerolab logs {word} {state.ref.id}' if lab else report['log_path']}")
    if not state.ended:
        err.print(f"It has not ended. Follow it with: zerolab train {word} {state.ref.id} --attach")
        err.print(f"Stop it with: zerolab stop {word} {state.ref.id}")
        raise typer.Exit(0 if detach else DETACHED)
    raise typer.Exit(int(state.status != "succeeded"))


def show(states: Iterable["State"], seen: "list[State] | None" = None) -> None:
    """A bar on a terminal, and lines elsewhere. The newest state is kept in `seen`."""
    from rich import progress

    columns = (progress.BarColumn(), progress.TextColumn("{task.description}", markup=False))
    shown, printed, has_shown_data = "", 0.0, False
    with progress.Progress(*columns, console=err, disable=not err.is_terminal) as bar:
        task = bar.add_task("", total=None)
        for state in states:
            if seen:
                seen[0] = state
            if state.data and not has_shown_data:
                err.print("\n".join(state.data.lines()))
                has_shown_data = True
            last, text = state.last, "" if state.ended else state.message
            if state.status == "running" and not (last or text):
                text = "the script is running; `zerolab logs --follow` shows what it prints"
            if last:
                text = f"step {last['step']}/{last['total_steps']}  loss {loss_text(last)}"
                text += f"  {last['tokens_per_s']:.0f} tokens/s"
                if state.seconds_left is not None:
                    left = duration(state.seconds_left)
                    text += f"  {left} left" if state.seconds_left else "  saving the model"
                if state.message and not state.ended:
                    text = f"step {last['step']}/{last['total_steps']}  {state.message}"
            bar.update(
                task, description=text, completed=last.get("step", 0), total=last.get("total_steps")
            )
            due = state.ended or time.monotonic() > printed + _LINE_EVERY_S
            if not err.is_terminal and text and text != shown and due:
                err.print(text)
                shown, printed = text, time.monotonic()

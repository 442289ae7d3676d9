"""What `train` and `submit` share: starting a run, following it, and saying how it ended."""

import contextlib
import shlex
import signal
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from zerolab.cli.output import clock, duration, err, loss_text, out, print_json, transfer_progress
from zerolab.errors import ZerolabError
from zerolab.training.contract.jobs import Priority

if TYPE_CHECKING:
    from zerolab.jobs.planned import PlannedRun
    from zerolab.jobs.submissions import Ref, State
    from zerolab.jobs.target import Target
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
    print_notes(planned.notes)
    ref = start(*find_resumed(planned, origin), detach)
    conclude(follow_to_end(planned.target, ref, detach), planned.target, as_json, detach)


def start(planned: "PlannedRun", resumes: "Ref | None", detach: bool) -> "Ref":
    with transfer_progress() as progress:
        ref = planned.start(progress, resumes)
    if planned.target.lab is None:
        err.print(f"Training {ref.run} on this computer, in {ref.folder}")
    else:
        hint = "" if detach else " Ctrl-C leaves it running."
        err.print(f"Submitted {ref.run} as {ref.id}.{hint}")
    return ref


def follow_to_end(target: "Target", ref: "Ref", detach: bool = False) -> "State":
    """On this computer, this is what runs it."""
    return _watch_here(ref) if target.lab is None else watch(target.kube, ref, detach)


def require_success(state: "State", target: "Target") -> None:
    """Of a job that a command has started for its own result."""
    if not state.ended:
        _say_how_to_come_back(state, target)
        raise typer.Exit(DETACHED)
    if state.status != "succeeded":
        raise _how_it_ended(state, state.ref.run, log_command(target, state.ref))


def _how_it_ended(state: "State", what: str, log: str) -> ZerolabError:
    cause = f": {state.message}" if state.message else ""
    return ZerolabError(f"{what} {state.status}{cause}", f"its log: {log}")


def print_notes(notes: list[str]) -> None:
    for note in notes:
        err.print(f"Note: {note}")


def find_resumed(planned: "PlannedRun", origin: str | None) -> "tuple[PlannedRun, Ref | None]":
    """Also returns the run with the settings that it takes over."""
    from zerolab.jobs.resume import find_origin

    if not origin:
        return planned, None
    with planned.target.open() as backend:
        found = find_origin(backend, planned.run, origin, planned.file.label, planned.written_in)
    err.print(f"Resuming {found.ref.run} {found.ref.id} after step {found.step}.")
    if kept := [f"{key}: {value}" for key, value in found.settings.items()]:
        err.print(f"It keeps {', '.join(kept)}.")
    return replace(planned, run=found.run), found.ref


def _watch_here(ref: "Ref") -> "State":
    from zerolab.jobs.backends.local.process import run_here, state_here, stop_once_saved

    def interrupt(*_: object) -> None:
        if not stop_once_saved(ref):
            raise KeyboardInterrupt
        err.print("Saving a checkpoint first. Ctrl-C again stops it at once.")

    # Ray is in a session of its own, and must not outlive this command.
    for ending in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, interrupt)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(run_here(ref)) as states:
        show(states)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return state_here(ref)


def watch(kube: "Kube", ref: "Ref", detach: bool) -> "State":
    from zerolab.jobs.backends.cluster.submit import follow
    from zerolab.jobs.submissions import State

    seen = [State(ref, "queued", "", [])]
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(follow(kube, ref)) as states:
        if detach:
            return next(states)
        show(states, seen)
    return seen[0]


def _command(name: str, target: "Target", *words: str) -> str:
    output = ["--output", str(target.output)] if target.output else []
    place = [target.lab, *words] if target.lab else [*words, "--here", *output]
    return shlex.join(["zerolab", name, *place])


def _say_how_to_come_back(state: "State", target: "Target") -> None:
    attach = _command("train", target, state.ref.id, "--attach")
    err.print(f"It has not ended. Follow it with: {attach}")
    err.print(f"Stop it with: {_command('stop', target, state.ref.id)}")


def ways_on(state: "State", target: "Target") -> list[str]:
    """For a run that has not succeeded, if it has a checkpoint."""
    from zerolab.jobs.submissions import resume_step

    with target.open() as backend:
        if not (step := resume_step(backend.files, state.ref)):
            return []
    return [
        f"To go on from step {step}, train it again with --resume.",
        f"For a model of it: {_command('export', target, state.ref.run)}",
    ]


def _success(state: "State") -> str:
    last, loss = state.last, state.held_out_loss
    steps = "steps"
    if last["step"] < last["total_steps"]:
        steps = f"of {last['total_steps']} steps, by early stopping"
    line = f"Succeeded after {last['step']} {steps}, with loss {last['loss'] or 0:.4f}"
    if loss is None:
        return f"{line}."
    before = f", from {state.held_out[0]:.4f}" if 0 in state.held_out else ""
    if state.exported_step in (None, last["step"]):
        return f"{line} and held-out loss {loss:.4f}{before}."
    return f"{line}. The model is of step {state.exported_step}: held-out loss {loss:.4f}{before}."


def conclude(state: "State", target: "Target", as_json: bool, detach: bool = False) -> NoReturn:
    report, lab = state.as_json(), target.lab
    print_notes([f"{line}." for line in state.stepped_down])
    if state.ended and not as_json:
        for line in state.restart_lines:
            out.print(line)
    if as_json:
        print_json(report)
    elif state.status == "succeeded":
        if state.last:
            if state.data:
                out.print(f"Data: {state.data}.")
            out.print(f"Model: {report['model_path']}\nMetrics: {report['metrics_path']}")
        else:
            out.print(f"Output: {report['model_path']}")
        if lab:
            what = "the model" if state.last else "it"
            out.print(f"To copy {what} here: {_command('get', target, report['model_path'])}")
        out.print(_success(state) if state.last else "Succeeded.")
    elif state.ended:
        steps = f" after {report['steps']} steps" if state.last else ""
        out.print(f"{state.status.capitalize()}{steps}. {state.message}")
        out.print(f"Log: {log_command(target, state.ref) if lab else report['log_path']}")
    if state.status == "stopped":
        for line in ways_on(state, target):
            (err if as_json else out).print(line)
    if not state.ended:
        _say_how_to_come_back(state, target)
        raise typer.Exit(0 if detach else DETACHED)
    raise typer.Exit(int(state.status != "succeeded"))


def progress_text(state: "State") -> str:
    """Of one that has not ended, apart from its steps."""
    text = state.message
    if state.status in ("restarting", "preempted"):
        text = f"{state.status}{':' * (state.status == 'preempted')} {text}"
    return f"{text}; it may start at {clock(state.starts_at)}" if state.starts_at else text


def while_running(states: Iterable["State"], what: str, log: str) -> Iterator["State"]:
    """The states in which it runs. Says what it waits for in the others, and raises if it ends."""
    shown = ""
    for state in states:
        if state.ended:
            raise _how_it_ended(state, f"the {what}", log)
        if state.status == "running":
            yield state
        elif progress_text(state) not in ("", shown):
            err.print(shown := progress_text(state))


def log_command(target: "Target", ref: "Ref") -> str:
    return _command("logs", target, ref.id)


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
            last, text = state.last, "" if state.ended else progress_text(state)
            if state.status == "running" and not (last or text or state.events[1:]):
                text = "the script is running; `zerolab logs --follow` shows what it prints"
            if last and (state.ended or state.status == "running"):
                text = f"step {last['step']}/{last['total_steps']}  loss {loss_text(last)}"
                metrics = last.get("metrics", {})
                for name in (
                    name for name in ("margin", "accuracy") if metrics.get(name) is not None
                ):
                    text += f"  {name} {metrics[name]:.2f}"
                if state.held_out:
                    text += f"  held-out {state.held_out[max(state.held_out)]:.4f}"
                text += f"  {last['tokens_per_s']:.0f} tokens/s"
                if state.seconds_left is not None:
                    left = duration(state.seconds_left)
                    text += f"  {left} left" if state.seconds_left else "  saving the model"
                    text += f"; {state.message}" * bool(state.message)
            bar.update(
                task, description=text, completed=last.get("step", 0), total=last.get("total_steps")
            )
            due = state.ended or time.monotonic() > printed + _LINE_EVERY_S
            if not err.is_terminal and text and text != shown and due:
                err.print(text)
                shown, printed = text, time.monotonic()

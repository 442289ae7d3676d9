"""zerolab export"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from zerolab.cli.following import follow_to_end, require_success
from zerolab.cli.output import (
    HereOption,
    JsonOption,
    RunsFolderOption,
    SubmissionArgument,
    TargetArgument,
    err,
    out,
    print_json,
    transfer_progress,
)
from zerolab.errors import UsageError

if TYPE_CHECKING:
    from zerolab.jobs.submissions import State
    from zerolab.jobs.target import Target

StepOption = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="That checkpoint. Default: the newest, or with keep_best the best."
    ),
]


def export(
    stack: TargetArgument = None,
    which: SubmissionArgument = None,
    step: StepOption = None,
    model_format: Annotated[
        Literal["hf", "ollama"], typer.Option("--format", help="For transformers, or for Ollama.")
    ] = "hf",
    to: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder on this computer, for a copy.")
    ] = None,
    push: Annotated[
        str | None,
        typer.Option(metavar="OWNER/NAME", help="Upload it to the Hugging Face hub, privately."),
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="With --push: for all to see.")] = False,
    here: HereOption = False,
    output: RunsFolderOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a model of any checkpoint, also of a run that was stopped, and take it home."""
    from zerolab.jobs.checkpoint_export import exported_step
    from zerolab.jobs.target import find_target
    from zerolab.publish import delivery, hub

    if public and not push:
        raise UsageError("--public goes with --push")
    if push and model_format == "ollama":
        raise UsageError("--push uploads the format of transformers", "leave out --format")
    if to and to.exists():
        raise UsageError(f"--to: {to} exists", "name a new folder")
    if push:
        hub.check_repository(push, public)
    target = find_target(stack, which, here, output)
    state = exported(target, step, needs_whole=model_format == "ollama")
    path, url = state.as_json()["model_path"], None
    with target.open() as backend, transfer_progress() as progress:
        if model_format == "ollama":
            path = str(delivery.for_ollama(backend, state, to, progress))
        elif to:
            path = str(delivery.copy(backend, state, to, progress))
        if push:
            url = delivery.to_hub(backend, state, to, push, public, progress)
    if as_json:
        origin = {"run": state.ref.run, "submission": state.ref.id, "step": exported_step(state)}
        print_json({"ok": True, "model_path": path, **origin, "url": url})
        return
    out.print(f"The model of step {exported_step(state)}: {path}")
    if url:
        out.print(f"It is {'public' if public else 'private'} at {url}")
    if model_format == "ollama":
        out.print(delivery.ollama_command(state, Path(path)))


def exported(target: "Target", step: int | None, needs_whole: bool = False) -> "State":
    """The submission that has this step's export. It is made first if there is none."""
    from zerolab.jobs.checkpoint_export import ExportJob, find_or_plan_export

    with target.open() as backend:
        found = find_or_plan_export(backend, target.run, step, needs_whole)
    if not isinstance(found, ExportJob):
        return found
    ref = target.start(found.contract, found.paths)
    err.print(f"Exporting step {found.contract.run.steps}, as {ref.run} {ref.id}.")
    require_success(state := follow_to_end(target, ref), target)
    return state

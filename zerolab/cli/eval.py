"""zerolab eval"""

from typing import Annotated

import typer

from zerolab.cli.export import StepOption, exported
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
    print_table,
    table,
    transfer_progress,
)
from zerolab.errors import UsageError
from zerolab.training.contract.evaluation import Comparison, Sample, Scores

_SHOWN_CHARACTERS = 400


def eval_(
    stack: TargetArgument = None,
    which: SubmissionArgument = None,
    step: StepOption = None,
    rows: Annotated[
        int,
        typer.Option(
            min=0, max=100_000, metavar="N", help="How many are answered. The loss is of all."
        ),
    ] = 100,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="How many answers to print.")] = 5,
    tasks: Annotated[
        str, typer.Option(metavar="A,B", help="lm-eval's tasks to score too.", show_default=False)
    ] = "",
    task_folder: Annotated[
        str | None, typer.Option(metavar="DIR", help="With --tasks: a folder of your own tasks.")
    ] = None,
    task_limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="With --tasks: so many examples of each.")
    ] = None,
    here: HereOption = False,
    output: RunsFolderOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare a run's model with its base on the held-out rows: loss, exact match and answers."""
    from zerolab.jobs import evaluations
    from zerolab.jobs.submissions import training_contract
    from zerolab.jobs.target import find_target

    names = tuple(tasks.replace(",", " ").split())
    if not names and (task_folder or task_limit):
        raise UsageError("--task-folder and --task-limit go with --tasks")
    target = find_target(stack, which, here, output)
    with target.open() as backend, transfer_progress() as progress:
        if not names:
            evaluations.require_held_out(
                training_contract(backend.files, backend.newest(target.run))
            )
        if task_folder:
            task_folder = evaluations.place_tasks(backend, task_folder, not here, progress)
    trained = exported(target, step)
    asked = Comparison(
        folder=trained.ref.folder,
        most_rows=rows,
        tasks=names,
        task_folder=task_folder,
        task_limit=task_limit,
    )
    ref = evaluations.start(target, trained, asked)
    err.print(f"Evaluating {trained.ref.run} {trained.ref.id}, as {ref.run} {ref.id}.")
    require_success(state := follow_to_end(target, ref), target)
    with target.open() as backend:
        scores = evaluations.read_scores(backend, ref)
    path = state.as_json()["model_path"]
    if as_json:
        origin = {"run": trained.ref.run, "submission": trained.ref.id, "scores_path": path}
        print_json({"ok": True, **origin, **scores.model_dump()})
        return
    for sample in scores.samples[:show]:
        _print_sample(sample)
    _print_scores(scores)
    out.print(f"\nAll answers: {path}")


def _print_sample(sample: Sample) -> None:
    def start(text: str) -> str:
        return text[:_SHOWN_CHARACTERS] + " ..." * (len(text) > _SHOWN_CHARACTERS)

    cut = "... " * (len(sample.prompt) > _SHOWN_CHARACTERS)
    out.print(cut + sample.prompt[-_SHOWN_CHARACTERS:].strip(), style="bold")
    answers = table("Expected", "Base", "Tuned")
    answers.add_row(*map(start, (sample.expected, sample.base, sample.tuned)))
    print_table(answers)
    out.print()


def _print_scores(scores: Scores) -> None:
    rows = table("", "Base", "Tuned")
    for key, label, style in (
        ("loss", f"Loss, on {scores.rows:,} held-out rows", ".4f"),
        ("exact_match", f"Exact match, of {len(scores.samples):,}", ".1%"),
        ("prefers_chosen", "Prefers the chosen answer", ".1%"),
    ):
        if None not in (values := [getattr(each, key) for each in (scores.base, scores.tuned)]):
            rows.add_row(label, *(format(value, style) for value in values))
    for task, found in scores.tasks.items():
        for metric in (m for m in found["tuned"] if "stderr" not in m and m in found["base"]):
            label = f"{task}: {metric}"
            rows.add_row(label, *(f"{found[name][metric]:.4f}" for name in ("base", "tuned")))
    print_table(rows)

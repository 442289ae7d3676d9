"""zerolab submit"""

from pathlib import Path
from typing import Annotated

import typer

from zerolab.cli.following import (
    DetachOption,
    PriorityOption,
    ResumeFromOption,
    ResumeOption,
    find_resumed,
    print_notes,
    start_and_follow,
)
from zerolab.cli.output import (
    HereOption,
    JsonOption,
    print_json,
)
from zerolab.cli.plan import print_run, run_json
from zerolab.errors import UsageError


def submit(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="One run's keys, as YAML.")],
    lab: Annotated[
        str | None,
        typer.Option(
            "--lab",
            "--kubeconfig",
            metavar="STACK",
            help="A member's kubeconfig, or a stack. Default: the one in KUBECONFIG.",
        ),
    ] = None,
    here: HereOption = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print its plan, and submit nothing.")
    ] = False,
    detach: DetachOption = False,
    resume: ResumeOption = False,
    resume_from: ResumeFromOption = None,
    priority: PriorityOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check a run file against the lab's limits, queue it and follow it. Needs no Pulumi."""
    from zerolab.jobs.planned import plan_target
    from zerolab.jobs.target import run_file_target

    if here and (lab or detach or dry_run):
        raise UsageError(
            "--here excludes --lab, --detach and --dry-run", "`zerolab plan FILE` only plans"
        )
    planned = plan_target(target := run_file_target(file, lab, here, None), priority)
    origin = resume_from or (target.run if resume else None)
    if not dry_run:
        start_and_follow(planned, origin, detach, as_json)
    from zerolab.jobs.storage import inputs

    print_notes(planned.notes)
    with target.open() as backend:
        planned, resumes = find_resumed(planned, origin)
        run = planned.run.contract.run
        inputs.check(backend.files, planned.file, run.inputs.named(run.name, bool(resumes)))
    if as_json:
        runs = {target.run: run_json(planned.run)}
        print_json({"ok": True, "problems": [], "notes": planned.notes, "runs": runs})
    else:
        print_run(target.run, planned.run)

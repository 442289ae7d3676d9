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
from zerolab.cli.sweep import run_sweep
from zerolab.errors import UsageError
from zerolab.plan.cluster.queue import require_priority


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
    runs = plan_target(target := run_file_target(file, lab, here, None), priority)
    if not dry_run and runs[1:]:
        run_sweep(runs, resume, resume_from, detach, as_json)
    if not dry_run:
        start_and_follow(
            runs[0], resume_from or (runs[0].name if resume else None), detach, as_json
        )
    from zerolab.jobs.storage import inputs
    from zerolab.jobs.storage.transfer import require_room

    print_notes(notes := runs[0].notes)
    plans = {}
    with target.open() as backend:
        for each in runs:
            planned, resumes = find_resumed(each, resume_from or (each.name if resume else None))
            written = planned.run.contract.run.inputs_as_written(resumes=bool(resumes))
            inputs.check(backend.files, planned.file, written)
            require_room(backend.files, planned.writes_bytes, planned.name)
            require_priority(
                planned.run.request.hardware.lab, backend.user, planned.run.contract.run.priority
            )
            plans[planned.name] = planned.run
    if as_json:
        shown = {name: run_json(plan) for name, plan in plans.items()}
        print_json({"ok": True, "problems": [], "notes": notes, "runs": shown})
        return
    for name, plan in plans.items():
        print_run(name, plan)

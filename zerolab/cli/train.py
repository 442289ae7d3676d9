"""zerolab train"""

from typing import Annotated

import typer

from zerolab.cli.following import (
    DetachOption,
    PriorityOption,
    ResumeFromOption,
    ResumeOption,
    conclude,
    start_and_follow,
    watch,
)
from zerolab.cli.output import HereOption, JsonOption, RunArgument, RunsFolderOption, TargetArgument
from zerolab.cli.sweep import run_sweep
from zerolab.errors import UsageError


def train(
    stack: TargetArgument = None,
    run: RunArgument = None,
    here: HereOption = False,
    output: RunsFolderOption = None,
    detach: DetachOption = False,
    attach: Annotated[
        bool,
        typer.Option("--attach", help="Follow RUN's newest submission, or the one with that id."),
    ] = False,
    as_json: JsonOption = False,
    resume: ResumeOption = False,
    resume_from: ResumeFromOption = None,
    priority: PriorityOption = None,
) -> None:
    """Submit a run and follow it. The exit code is the run's result."""
    from zerolab.jobs.planned import plan_target
    from zerolab.jobs.target import find_target

    if here + detach + attach > 1:
        raise UsageError("--here, --detach and --attach exclude each other")
    if attach and (resume or resume_from):
        raise UsageError("--attach follows a submission, and --resume makes one", "use one of them")
    target = find_target(stack, run, here, output)
    if attach:
        with target.open() as backend:
            ref = backend.newest(target.run)
        conclude(watch(target.kube, ref, detach=False), target, as_json)
    if len(runs := plan_target(target, priority)) > 1:
        run_sweep(runs, resume, resume_from, detach, as_json)
    start_and_follow(runs[0], resume_from or (runs[0].name if resume else None), detach, as_json)

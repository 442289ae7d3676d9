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
        conclude(watch(target.kube, ref, detach=False), target.lab, as_json)
    origin = resume_from or (target.run if resume else None)
    start_and_follow(plan_target(target, priority), origin, detach, as_json)

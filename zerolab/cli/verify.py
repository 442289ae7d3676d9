"""zerolab verify"""

from typing import Annotated

import typer

from zerolab.cli.output import JsonOption, StackArgument, report_checks
from zerolab.lab.stack import find_stack
from zerolab.plan.load import load_plan


def verify(
    stack: StackArgument,
    wait: Annotated[
        int, typer.Option(min=0, help="Seconds for which to try again, as after a restart.")
    ] = 0,
    as_json: JsonOption = False,
) -> None:
    """Check the deployed lab: nodes, DNS, KubeRay, storage, GPUs, an all-reduce and the quota."""
    from zerolab.jobs.backends.cluster.connect import connect
    from zerolab.verify.checks import run_checks

    found = find_stack(stack)
    plan = load_plan(found)
    report_checks(run_checks(connect(found), plan, wait), as_json)

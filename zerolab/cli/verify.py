"""zerolab verify"""

import contextlib
import time
from dataclasses import asdict
from typing import Annotated

import typer

from zerolab.cli.output import JsonOption, StackArgument, out, print_json
from zerolab.errors import UnreachableError
from zerolab.lab.stack import find_stack
from zerolab.plan.load import load_plan

_RETRY_S = 3


def verify(
    stack: StackArgument,
    wait: Annotated[
        int, typer.Option(min=0, help="Seconds for which to try again, as after a restart.")
    ] = 0,
    as_json: JsonOption = False,
) -> None:
    """Check the deployed lab: nodes, DNS, KubeRay, storage, ConfigMaps and the quota."""
    from zerolab.jobs.connect import connect
    from zerolab.verify.checks import run_checks

    found = find_stack(stack)
    plan, kube = load_plan(found), connect(found)
    checks = []
    deadline = time.monotonic() + wait
    while time.monotonic() < deadline:
        with contextlib.suppress(UnreachableError):
            attempt = run_checks(kube, plan)
            if all(check.status == "ok" for check in attempt):
                checks = attempt
                break
        time.sleep(_RETRY_S)
    checks = checks or run_checks(kube, plan)

    statuses = {check.status for check in checks}
    if as_json:
        print_json({"ok": statuses == {"ok"}, "checks": [asdict(check) for check in checks]})
    else:
        for check in checks:
            line = f"{check.status:8}{check.name:12}{check.message}"
            out.print(line, style=None if check.status == "ok" else "red")
            if check.fix:
                out.print(f"{'':20}{check.fix}")
    raise typer.Exit(1 if "failed" in statuses else 3 if "unknown" in statuses else 0)

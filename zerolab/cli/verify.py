"""zerolab verify"""

from dataclasses import asdict

import typer

from zerolab.cli.output import JsonOption, StackArgument, out, print_json
from zerolab.lab.stack import find_stack
from zerolab.plan.load import load_plan


def verify(stack: StackArgument, as_json: JsonOption = False) -> None:
    """Check the deployed lab: nodes, DNS, KubeRay, storage, ConfigMaps and the quota."""
    from zerolab.jobs.connect import connect
    from zerolab.verify import checks

    found = find_stack(stack)
    plan = load_plan(found)
    results = []
    for check in checks.verify(connect(found), plan):
        results.append(check)
        if not as_json:
            out.print(
                f"{check.status:8}{check.name:12}{check.message}",
                style=None if check.status == "ok" else "red",
            )
            if check.fix:
                out.print(f"{'':20}{check.fix}")
    statuses = {check.status for check in results}
    if as_json:
        print_json({"ok": statuses == {"ok"}, "checks": [asdict(check) for check in results]})
    raise typer.Exit(1 if "failed" in statuses else 3 if "unknown" in statuses else 0)

"""zerolab doctor"""

import os

from zerolab.checks import Check
from zerolab.cli.output import JsonOption, StackArgument, report_checks
from zerolab.errors import UsageError
from zerolab.lab.reader import TOKEN_KEY, read_lab
from zerolab.lab.stack import find_stack
from zerolab.plan.load import load_plan


def doctor(stack: StackArgument, as_json: JsonOption = False) -> None:
    """Check the Proxmox hosts against the plan. Changes nothing."""
    from zerolab.doctor.examine import examine, open_survey
    from zerolab.proxmox import TOKEN_VARIABLE
    from zerolab.tools.pulumi import ask, has_proxmox_plugin

    found = find_stack(stack)
    plan = load_plan(found)
    if not plan.lab.proxmox:
        raise UsageError(
            f"{found.label} takes its machines from {plan.source}, and doctor checks Proxmox hosts",
            "`zerolab verify` checks any lab, once it is deployed",
        )
    in_file = TOKEN_KEY in read_lab(found).document.data["config"]
    token = ask(found, "config", "get", TOKEN_KEY) if in_file else os.environ.get(TOKEN_VARIABLE)
    checks = examine(found, plan, open_survey(plan.lab.proxmox, found, token))
    plugin = Check("plugin", "ok", "Pulumi has the Proxmox provider")
    if not has_proxmox_plugin():
        message = "the Proxmox provider is not installed here, and `pulumi preview` needs it"
        plugin = Check("plugin", "warning", message, "run `zerolab tools install` in the project")
    report_checks([*checks, plugin], as_json)

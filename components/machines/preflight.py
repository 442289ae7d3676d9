"""The doctor, as part of every preview of a Proxmox lab."""

import os

import pulumi

from zerolab.components.identity import GENERATED, public_key_of
from zerolab.doctor.examine import examine, open_survey
from zerolab.doctor.survey import Survey
from zerolab.lab.problems import InvalidLabError, Problem
from zerolab.lab.reader import TOKEN_KEY
from zerolab.lab.stack import Stack
from zerolab.plan.planner import Plan
from zerolab.proxmox import TOKEN_VARIABLE


def planned_public_key() -> str:
    """As `Case.public_key`."""
    key = pulumi.runtime.get_config("zerolab:ssh_key")
    return public_key_of(key) if key else GENERATED


def checked_survey(stack: Stack, plan: Plan) -> Survey:
    """What Proxmox has, once the doctor has found nothing in it that would fail the deploy."""
    assert plan.lab.proxmox
    # Not `Config.get_secret`, whose value would come too late to stop the program.
    token = pulumi.runtime.get_config(TOKEN_KEY)
    survey = open_survey(plan.lab.proxmox, stack, token or os.environ.get(TOKEN_VARIABLE))
    checks = examine(stack, plan, survey, planned_public_key())
    faults = [
        Problem(check.name, check.message, check.fix.replace("\n", "\n    "))
        for check in checks
        if check.status in ("failed", "unknown")
    ]
    if faults:
        raise InvalidLabError(f"{stack.label}, on {survey.api.endpoint},", faults)
    for check in checks:
        if check.status == "warning":
            pulumi.log.warn("; ".join(filter(None, (check.message, check.fix))))
    return survey

"""The current stack's plan, checked before any resource is declared."""

import contextlib
import os
from collections.abc import Iterator

import pulumi

from zerolab.components.identity import GENERATED, public_key_of
from zerolab.doctor.examine import examine, open_survey
from zerolab.doctor.survey import Survey
from zerolab.errors import ZerolabError
from zerolab.lab.document import Document
from zerolab.lab.problems import InvalidLabError, Problem
from zerolab.lab.reader import TOKEN_KEY, validate_lab
from zerolab.lab.stack import Stack, stack_named
from zerolab.plan.load import load_plan
from zerolab.plan.planner import MEMORY_NOTE, Plan
from zerolab.proxmox import TOKEN_VARIABLE


@contextlib.contextmanager
def without_traceback() -> Iterator[None]:
    try:
        yield
    except ZerolabError as error:
        raise pulumi.RunError(str(error)) from None


def checked_plan() -> tuple[Stack, Plan]:
    """Reads the stack file itself, as `zerolab plan` does, since Pulumi passes on no lines."""
    stack = stack_named(pulumi.get_stack())
    with without_traceback():
        plan = load_plan(stack)
        if plan.findings.blockers:
            raise InvalidLabError(stack.label, plan.findings.blockers)
        given, _ = validate_lab(pulumi.Config("zerolab").get_object("lab"), Document(stack.file))
        if given != plan.lab:
            raise ZerolabError(
                f"Pulumi's zerolab:lab is not the one in {stack.label}",
                "keep the whole lab in that file, without --config-file or an imported environment",
            )
        key_file = plan.lab.ssh and plan.lab.ssh.key_file
        for key, written in ("kubeconfig", plan.lab.kubeconfig), ("ssh.key_file", key_file):
            if written and not stack.local_path(written).is_file():
                raise ZerolabError(
                    f"{key}: {stack.local_path(written)} does not exist", "correct the path"
                )
    for note in plan.findings.notes:
        (pulumi.log.info if note == MEMORY_NOTE else pulumi.log.warn)(note)
    return stack, plan


def checked_survey(stack: Stack, plan: Plan) -> Survey:
    """What Proxmox has, once the doctor has found nothing in it that would fail the deploy."""
    assert plan.lab.proxmox
    # Not `Config.get_secret`, whose value would come too late to stop the program.
    token, key = map(pulumi.runtime.get_config, (TOKEN_KEY, "zerolab:ssh_key"))
    survey = open_survey(plan.lab.proxmox, stack, token or os.environ.get(TOKEN_VARIABLE))
    checks = examine(stack, plan, survey, public_key_of(key) if key else GENERATED)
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

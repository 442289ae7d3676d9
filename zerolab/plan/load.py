"""Reads a stack and plans it: the one way in for every command and for Pulumi."""

from dataclasses import replace

from zerolab.lab.certificates import read_private_ca
from zerolab.lab.models import is_shared, resolve_models
from zerolab.lab.problems import InvalidLabError
from zerolab.lab.reader import read_lab
from zerolab.lab.stack import Stack
from zerolab.plan.findings import Findings
from zerolab.plan.planner import Plan, plan_lab


def load_plan(stack: Stack) -> Plan:
    """Raises `InvalidLabError` with every problem, each with its line."""
    reading = read_lab(stack)
    problems = reading.problems
    if reading.lab:
        models, unknown_models, notes = resolve_models(reading.lab, stack)
        private_ca, unreadable = read_private_ca(reading.lab, stack)
        plan = plan_lab(reading.lab, models, private_ca)
        problems = problems + unknown_models + unreadable + plan.findings.problems
        if not problems:
            notes += [
                f"runs.{name}.data: {stack.local_path(run.data)} does not exist yet."
                for name, run in reading.lab.runs.items()
                if not is_shared(run.data) and not stack.local_path(run.data).is_file()
            ]
            blockers = [reading.locate(blocker) for blocker in plan.findings.blockers]
            return replace(plan, findings=Findings([], blockers, notes + plan.findings.notes))
    located = sorted(map(reading.locate, problems), key=lambda problem: problem.line or 0)
    raise InvalidLabError(stack.label, located)

"""Reads a stack and plans it: the one way in for every command and for Pulumi."""

from dataclasses import replace
from typing import Any

from zerolab.lab.certificates import read_private_ca
from zerolab.lab.problems import BadValueError, InvalidLabError, Problem
from zerolab.lab.reader import Reading, read_lab
from zerolab.lab.schema import Lab
from zerolab.lab.stack import Stack
from zerolab.models.lock import is_shared, resolve_models
from zerolab.models.model import Model
from zerolab.plan.findings import Findings
from zerolab.plan.planner import Plan, plan_lab
from zerolab.plan.run.data import named_files
from zerolab.plan.run.own_file import OwnFile, read_own_files
from zerolab.training.model.adapter_config import ADAPTER_FILES, CONFIG_FILE, adapter_settings


def load_plan(stack: Stack, may_set_up: bool = False) -> Plan:
    """Raises `InvalidLabError` with every problem, each with its line.

    `may_set_up` allows installing torch in the cache, to profile a model.
    """
    reading = read_lab(stack)
    problems = reading.problems
    if reading.lab:
        read = Findings()
        models, files = read_inputs(reading.lab, stack, read, may_set_up)
        private_ca, unreadable = read_private_ca(reading.lab, stack)
        plan = plan_lab(reading.lab, models, private_ca, files)
        problems = problems + read.problems + unreadable + plan.findings.problems
        if not problems:
            blockers = [reading.locate(blocker) for blocker in plan.findings.blockers]
            return replace(plan, findings=Findings([], blockers, read.notes + plan.findings.notes))
    raise InvalidLabError(stack.label, located(reading, problems))


def located(reading: Reading, problems: list[Problem]) -> list[Problem]:
    return sorted(map(reading.locate, problems), key=lambda problem: problem.line or 0)


def read_inputs(
    lab: Lab, stack: Stack, findings: Findings, may_set_up: bool
) -> tuple[dict[str, Model], dict[str, OwnFile]]:
    """What the runs name outside the file, by the run."""
    runs = {name: run for name, run in lab.runs.items() if run.enabled}
    enabled = lab.model_copy(update={"runs": runs})
    models, problems, notes = resolve_models(enabled, stack, may_set_up)
    findings.problems += problems
    findings.notes += notes
    files = read_own_files(enabled, stack, findings)
    findings.notes += [
        f"{stack.run_path(lab.written_name(name)).key(key)}: {stack.local_path(written)} does not "
        "exist yet."
        for name, run in runs.items()
        for key, written in named_files(run)
        if not (is_shared(written) or stack.local_path(written).is_file())
    ]
    for name, run in runs.items():
        if run.lora and run.lora.adapter and not is_shared(run.lora.adapter):
            try:
                models[name] = replace(models[name], adapter=_adapter_in(stack, run.lora.adapter))
            except BadValueError as error:
                key = stack.run_path(lab.written_name(name)).key("lora.adapter")
                findings.problem(key, str(error), error.fix)
    findings.problems[:] = dict.fromkeys(findings.problems)
    findings.notes[:] = dict.fromkeys(findings.notes)
    return models, files


def _adapter_in(stack: Stack, written: str) -> dict[str, Any]:
    folder = stack.local_path(written)
    if missing := [name for name in ADAPTER_FILES if not (folder / name).is_file()]:
        fix = "name a run's adapter/ folder, or download one from the hub first"
        raise BadValueError(f"{folder} has no {missing[0]}", fix)
    return adapter_settings((folder / CONFIG_FILE).read_bytes())

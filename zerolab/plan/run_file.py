"""Plans a run file: against what a lab has published, or for one computer."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from typing import Any, Self

from zerolab.errors import ZerolabError
from zerolab.lab.document import Document, KeyPath
from zerolab.lab.fields import name_with
from zerolab.lab.problems import InvalidLabError, Problem, RunPath
from zerolab.lab.reader import ROOT, Reading, validate_lab
from zerolab.lab.run_file import NAME_KEY, RunFile
from zerolab.lab.schema import Lab
from zerolab.plan.cluster.computer import Computer, computer_hardware
from zerolab.plan.cluster.hardware import Hardware, plan_hardware
from zerolab.plan.cluster.runtime import Runtime, code_name
from zerolab.plan.findings import Findings
from zerolab.plan.fit.runs import RunPlan
from zerolab.plan.load import located, read_inputs
from zerolab.plan.planner import plan_runs

# The name is checked apart, since one that is not valid would hide the other problems.
_STAND_IN = RunPath("run", in_lab_file=False)
_FOR_A_LAB = (
    *("nodes", "gpus_per_pod", "cpu_per_worker", "memory_per_worker"),
    *("priority", "time_limit"),
)


@dataclass(frozen=True)
class Limits:
    written: dict[str, Any]
    """The lab without its runs, and without how its machines are reached."""
    runtime: Runtime

    @classmethod
    def parse(cls, text: str) -> Self:
        content = json.loads(text)
        if "lab" not in content or content["runtime"]["code"] != code_name():
            theirs, ours = content.get("release", "0.1.0"), metadata.version("zerolab")
            which = (
                f"another commit of {ours}" if theirs == ours else f"{theirs}, and this is {ours}"
            )
            raise ZerolabError(
                f"the lab was deployed with another release of zerolab: {which}",
                "install the release that its administrator has, or have them run `pulumi up`",
            )
        return cls(content["lab"], Runtime(**content["runtime"]))

    @property
    def lab(self) -> Lab:
        return Lab.model_validate(self.written)


def load_run(
    file: RunFile, limits: Limits, user: str, options: Mapping[str, object]
) -> tuple[list[RunPlan], list[str]]:
    """Returns a plan for each run of its sweep, or else one, and the notes.

    `options` are from the command line, and replace keys.
    """
    name, keys, document = file.read()
    hardware_of = partial(_hardware_for_run, user)
    return _plan_file(file, limits.written, hardware_of, name, {**keys, **options}, document)


def load_run_here(
    file: RunFile, computer: Computer, options: Mapping[str, object] | None = None
) -> tuple[list[RunPlan], list[str]]:
    """Like `load_run`."""
    name, keys, document = file.read()
    own = {
        key: value for key, value in {**keys, **(options or {})}.items() if key not in _FOR_A_LAB
    }
    plans, notes = _plan_file(file, {}, partial(computer_hardware, computer), name, own, document)
    if unused := [key for key in _FOR_A_LAB if key in keys]:
        notes.append(f"Only a lab uses {', '.join(unused)}.")
    return plans, [*computer.notes, *notes]


def hardware_for(user: str, lab: Lab) -> Hardware:
    return replace(plan_hardware(lab, Findings()), gpu_limit=lab.gpu_limit(user))


def _hardware_for_run(user: str, lab: Lab) -> Hardware:
    """A `low` run may ask for more than its member's limit, but takes no more unasked."""
    is_free = all(run.priority == "low" and run.workers for run in lab.runs.values())
    return plan_hardware(lab, Findings()) if is_free else hardware_for(user, lab)


def _plan_file(
    file: RunFile,
    lab: Mapping[str, Any],
    hardware_of: Callable[[Lab], Hardware],
    name: str,
    run: object,
    document: Document,
) -> tuple[list[RunPlan], list[str]]:
    def in_lab(run: object, name: str) -> Reading:
        place = (*ROOT, "runs", name)
        lines = {(*place, *path): line for path, line in document.lines.items()}
        spellings = {(*place, *path): text for path, text in document.spellings.items()}
        moved = Document(document.file, None, lines, spellings)
        return Reading(*validate_lab({**lab, "runs": {name: run}}, moved, _own_path), moved, place)

    findings, reading = Findings(), in_lab(run, _STAND_IN.name)
    for path, message, fix in document.faults:
        findings.problem(".".join(path), message, fix)
    planned = {}
    if reading.lab:
        hardware = hardware_of(reading.lab)
        models, files = read_inputs(reading.lab, file, findings, may_set_up=True)
        paths = map(file.run_path, reading.lab.runs)
        planned = plan_runs(paths, hardware, models, files, findings)
        if not (planned or reading.problems or findings.problems):
            findings.problem("enabled", "is false", "remove it")
    problems = located(reading, reading.problems + findings.problems + findings.blockers)
    line = document.lines.get((NAME_KEY,))
    problems = [
        Problem(NAME_KEY, problem.message, problem.fix.replace("call it", "write name:"), line)
        for problem in in_lab({"script": "a.py"}, name).problems
    ] + [replace(p, fix=_for_a_member(p.fix)) for p in problems]
    if problems:
        raise InvalidLabError(file.label, problems)
    return [_named(plan, name, n) for n, plan in enumerate(planned.values(), 1)], findings.notes


def _named(plan: RunPlan, name: str, number: int) -> RunPlan:
    if not (combination := plan.training.sweep):
        return replace(plan, contract=plan.contract.with_run(name=name))
    sweep = combination.model_copy(update={"of": name})
    contract = plan.contract.with_run(name=name_with(name, str(number)), sweep=sweep)
    return replace(plan, contract=contract)


def _for_a_member(fix: str) -> str:
    if re.search(r"\b(quota|nodes)\.[\w.-]+:", fix):
        return f"{fix} (`quota` and `nodes` are the administrator's to set)"
    return fix


def _own_path(in_lab: KeyPath) -> str:
    """Without `runs` and the run's name."""
    return ".".join(in_lab[2:]) or str(_STAND_IN)

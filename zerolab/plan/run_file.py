"""A member's run file, planned against what the lab has published."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from zerolab.errors import UsageError, ZerolabError
from zerolab.lab.document import Document, read_document
from zerolab.lab.fields import name_like
from zerolab.lab.problems import InvalidLabError, Problem
from zerolab.lab.reader import ROOT, Reading, validate_lab
from zerolab.lab.schema import Lab
from zerolab.lab.stack import Stack
from zerolab.plan.cluster.hardware import plan_hardware
from zerolab.plan.cluster.runtime import Runtime, code_name
from zerolab.plan.findings import Findings
from zerolab.plan.fit.runs import RunPlan
from zerolab.plan.load import located, read_inputs
from zerolab.plan.planner import plan_runs
from zerolab.training.contract.spec import Script

_NAME = "name"
_STAND_IN = "run"


@dataclass(frozen=True)
class Limits:
    written: dict[str, Any]
    """The lab without its runs, and without how its machines are reached."""
    runtime: Runtime

    @classmethod
    def parse(cls, text: str) -> Self:
        content = json.loads(text)
        if "lab" not in content or content["runtime"]["code"] != code_name():
            raise ZerolabError(
                "the lab was deployed with another release of zerolab than this one",
                "install the release that its administrator has, or have them run `pulumi up`",
            )
        return cls(content["lab"], Runtime(**content["runtime"]))

    @property
    def lab(self) -> Lab:
        return Lab.model_validate(self.written)


@dataclass(frozen=True)
class RunFile(Stack):
    """Stands in for the stack file. Its `name` is the lab's, and paths start at its own folder."""

    @property
    def lock_file(self) -> Path:
        return self.file.with_suffix(".lock.json")


def load_run(
    file: RunFile, limits: Limits, user: str, options: Mapping[str, object]
) -> tuple[RunPlan, list[str]]:
    """The plan and its notes. `options` are from the command line, and replace the file's keys."""
    if file.file.suffix == ".py":
        raise UsageError(
            f"{file.label} is a program, and `submit` takes a run file",
            f"write `script: {file.file.name}` in a run.yaml beside it, and submit that",
        )
    document = read_document(file.file)
    if not isinstance(run := document.data, dict) or {"config", "runs"} & run.keys():
        raise UsageError(
            f"{file.label} does not hold one run",
            "write the run's keys at the left margin: `model: ...`, `data: ...`, or `script: ...`",
        )
    given = None if run.get(_NAME) is None else document.spellings.get((_NAME,))
    name = given or name_like(file.file.stem)
    run = {key: value for key, value in run.items() if key != _NAME or isinstance(value, dict)}
    return plan_one(file, limits, user, name, {**run, **options}, document)


def plan_one(
    file: Stack, limits: Limits, user: str, name: str, run: object, document: Document
) -> tuple[RunPlan, list[str]]:
    def in_lab(run: object, name: str) -> Reading:
        place = (*ROOT, "runs", name)
        lines = {(*place, *path): line for path, line in document.lines.items()}
        spellings = {(*place, *path): text for path, text in document.spellings.items()}
        moved = Document(document.file, None, lines, spellings)
        return Reading(*validate_lab({**limits.written, "runs": {name: run}}, moved), moved)

    # The name is checked apart, since one that is not valid would hide the other problems.
    findings, reading = Findings(), in_lab(run, _STAND_IN)
    for path, message, fix in document.faults:
        findings.problem(".".join(("runs", _STAND_IN, *path)), message, fix)
    planned = {}
    if reading.lab:
        hardware = replace(
            plan_hardware(reading.lab, Findings()), gpu_limit=reading.lab.gpu_limit(user)
        )
        planned = plan_runs(hardware, *read_inputs(reading.lab, file, findings), findings)
        if not (planned or reading.problems or findings.problems):
            findings.problem(f"runs.{_STAND_IN}.enabled", "is false", "remove it")
    problems = located(reading, reading.problems + findings.problems + findings.blockers)
    line = document.lines.get((_NAME,))
    problems = [
        Problem(_NAME, problem.message, problem.fix.replace("call it", "write name:"), line)
        for problem in in_lab({"script": "a.py"}, name).problems
    ] + [
        Problem(_own_keys(p.path), _own_keys(p.message), _for_a_member(p.fix), p.line)
        for p in problems
    ]
    if problems:
        raise InvalidLabError(file.label, problems)
    plan = planned[_STAND_IN]
    named = replace(plan, contract=plan.contract.with_run(name=name))
    return named, [_own_keys(note).removeprefix("the run: ") for note in findings.notes]


def plan_idle(
    place: Stack,
    limits: Limits,
    user: str,
    name: str,
    keys: Mapping[str, object],
    options: Mapping[str, str],
) -> RunPlan:
    """Pods that train nothing. `options` names the command's option behind each of `keys`."""
    try:
        run = {"script": "none.py", **keys}
        planned, _ = plan_one(place, limits, user, name, run, Document(place.file))
    except InvalidLabError as error:
        first = error.problems[0]
        key = first.path.partition(".")[0]
        fix = "ask for fewer" if key == "gpus_per_pod" else first.fix.partition(";")[0]
        raise ZerolabError(f"{options.get(key, name)}: {first.message}", fix) from None
    return replace(planned, contract=planned.contract.with_run(script=Script(path=None)))


def _for_a_member(fix: str) -> str:
    needs_the_lab = re.search(r"\b(quota|nodes)\.[\w.-]+:", _own_keys(fix))
    return _own_keys(fix) + " (`quota` and `nodes` are the administrator's to set)" * bool(
        needs_the_lab
    )


def _own_keys(text: str) -> str:
    return text.replace(f"runs.{_STAND_IN}.", "").replace(f"runs.{_STAND_IN}", "the run")

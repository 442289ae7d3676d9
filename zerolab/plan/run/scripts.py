"""A run that brings its own program."""

from pathlib import PurePosixPath

from zerolab.lab.schema import Run
from zerolab.plan.findings import Findings
from zerolab.training.contract.spec import Script


def plan_script(path: str, run: Run, findings: Findings) -> Script | None:
    if not run.script:
        for key in (key for key in ("args", "workdir", "pip", "launcher") if getattr(run, key)):
            findings.problem(f"{path}.{key}", "is for a script", "add `script:`, or remove it")
        return None
    if PurePosixPath(run.script).suffix != ".py":
        findings.problem(
            f"{path}.script",
            f"{run.script} is not the name of a Python file",
            "write it like `script: train.py`, and put its arguments under `args:`",
        )
    return Script(
        path=run.script,
        workdir=run.workdir,
        args=tuple(run.args),
        pip=tuple(run.pip),
        launcher=run.launcher,
    )

"""A run that brings its own program."""

from pathlib import PurePosixPath

from zerolab.lab.schema import Run
from zerolab.plan.findings import Findings
from zerolab.training.contract.jobs import Code, Job, Script, Train


def check_script(path: str, run: Run, findings: Findings) -> None:
    if not run.script:
        for key in (key for key in ("args", "workdir", "pip", "launcher") if getattr(run, key)):
            findings.problem(f"{path}.{key}", "is for a script", "add `script:`, or remove it")
    elif PurePosixPath(run.script).suffix != ".py":
        findings.problem(
            f"{path}.script",
            f"{run.script} is not the name of a Python file",
            "write it like `script: train.py`, and put its arguments under `args:`",
        )


def job_for(run: Run, planned: Train) -> Job:
    """A script gets the workers, the pods and the inputs that were planned for zerolab's loop."""
    if not run.script:
        return planned
    code = Code(
        path=run.script,
        workdir=run.workdir,
        args=tuple(run.args),
        pip=tuple(run.pip),
        launcher=run.launcher,
    )
    shared = Script.model_fields.keys() & Train.model_fields.keys() - {"kind"}
    return Script(code=code, **{key: getattr(planned, key) for key in shared})

"""What planning does differently for zerolab's loop and for a run that brings its own script."""

from pathlib import PurePosixPath
from typing import Any

from zerolab.lab.problems import Problem, RunPath
from zerolab.lab.run_schema import Run
from zerolab.models.model import Model
from zerolab.plan.deepspeed import unsupported_by_loop
from zerolab.plan.findings import Findings
from zerolab.plan.run.data import check_data
from zerolab.plan.run.model_checks import check_model
from zerolab.plan.run.tuning import check_tuning
from zerolab.training.contract.jobs import Code, Job, Script, Train


def check_own_keys(path: RunPath, run: Run, written: Run, model: Model, findings: Findings) -> None:
    """`run` has its defaults, and what its own DeepSpeed file sets."""
    if not run.script:
        check_model(path, run, model, findings)
        check_data(path, run, findings)
        check_tuning(path, run, written, model, findings)
        for key in (key for key in ("args", "workdir", "pip", "launcher") if getattr(run, key)):
            findings.problem(path.key(key), "is for a script", "add `script:`, or remove it")
    elif not isinstance(run.data, str):
        message = "is a list, and a script gets one path"
        findings.problem(path.key("data"), message, "name one file or folder")
    elif PurePosixPath(run.script).suffix != ".py":
        findings.problem(
            path.key("script"),
            f"{run.script} is not the name of a Python file",
            "write it like `script: train.py`, and put its arguments under `args:`",
        )


def unsupported(run: Run, ds_config: dict[str, Any]) -> list[Problem]:
    """A script may use all that DeepSpeed has."""
    return [] if run.script else unsupported_by_loop(ds_config)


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

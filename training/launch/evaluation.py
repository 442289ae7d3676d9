"""Runs an evaluation. Needs no Ray."""

import importlib.util
import os
import signal
from pathlib import Path

from zerolab.training.contract.evaluation import LM_EVAL
from zerolab.training.contract.folder import CONTRACT_FOLDER, PACKAGES_FOLDER
from zerolab.training.contract.jobs import Evaluate
from zerolab.training.contract.spec import Contract
from zerolab.training.launch import packages
from zerolab.training.launch.child import run_python

_PIP_FIX = "--tasks needs a package index, or here lm-eval installed beside zerolab"


def run(contract: Contract[Evaluate]) -> str:
    """Returns why it failed, if it did."""
    job, folder = contract.run, Path(contract.submission.folder)
    # A pod's first process ignores it otherwise, and would keep the GPUs for all its grace period.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    variables = {"PYTHONUNBUFFERED": "1"}
    if job.comparison.tasks and not importlib.util.find_spec("lm_eval"):
        installed = packages.install((LM_EVAL,), folder / PACKAGES_FOLDER, folder, _PIP_FIX)
        variables |= packages.in_front(installed)
    arguments = ["-m", "zerolab.training.evaluation.compare", str(folder / CONTRACT_FOLDER)]
    workdir = Path(job.comparison.task_folder or folder)
    error = run_python(arguments, workdir, variables)
    return error.partition("RunError: ")[2] or (error and f"the evaluation {error}")

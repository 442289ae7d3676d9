"""Downloads the `local` lab's models and any named ones, so that only set-up needs the network."""

import os
import sys

from zerolab.lab.stack import find_stack
from zerolab.plan.load import load_plan
from zerolab.training.contract.records import ModelSource
from zerolab.training.model import download

if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    for run in load_plan(find_stack("local")).runs.values():
        if run.training.model.kind == "hub":
            download.download(run.training.model)
    for name in sys.argv[1:]:
        download.download(ModelSource(name=name, kind="hub"))

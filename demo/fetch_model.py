"""Downloads the models of the `local` lab, so that nothing after set-up needs the network."""

import os

from zerolab.lab.stack import find_stack
from zerolab.plan.load import load_plan
from zerolab.training import hub

if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    for run in load_plan(find_stack("local")).runs.values():
        if run.contract.run.model.kind == "hub":
            hub.download(run.contract.run.model)

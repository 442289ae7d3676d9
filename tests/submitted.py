"""A submission to a sandbox lab, watched through the files on the sandbox's disk."""

import json
import subprocess
import sys
from pathlib import Path

import yaml
from frozen import processes
from lab_project import wait_until
from reference import losses_in

RANK = "ray::RayTrain"


class Submitted:
    def __init__(self, lab, *arguments):
        self.lab, self.sandbox = lab, lab.folder / ".zerolab/sandbox/local"
        report = lab.report("train", "local", *arguments, "--detach")
        self.id = report["submission"]
        metrics = Path(report["metrics_path"])
        self.folder = self.sandbox / f"exports/10.200.0.10/zerolab{metrics.parent}"

    def log(self):
        return log.read_text() if (log := self.folder / "train.log").exists() else ""

    def starts(self):
        """The step at which rank 0 began, each time."""
        lines = (line for line in self.log().splitlines() if "rank 0 of" in line)
        return [int(line.rpartition(" ")[2]) for line in lines]

    def wait_for_start(self, count):
        """Until that start has passed a checkpoint, and at least three steps."""

        def gone_on():
            assert not (self.folder / "result.json").exists(), self.log()[-6000:]
            starts = self.starts()
            last = self.log().rpartition("rank 0 of")[2]
            return len(starts) >= count and f"step {starts[-1] + 7}/" in last

        wait_until(gone_on, f"start {count}", 900)

    def survives(self, fault):
        count = len(self.starts())
        fault()
        self.wait_for_start(count + 1)
        assert self.starts()[-1] > self.starts()[count - 1]

    def ranks(self):
        return [
            p for machine in ("cp-1", "worker-1") for p in processes(self.sandbox, machine, RANK)
        ]

    def delete(self, kind):
        [pod, *_] = self.lab.objects("pods", "-l", f"ray.io/node-type={kind}")
        self.lab.kubectl("delete", "pod", pod["metadata"]["name"], "--grace-period=0", "--force")


def unbroken(lab, steps, run="mortal", **keys):
    stack = yaml.safe_load(lab.stack_file().read_text())["config"]["zerolab:lab"]
    runs = {"whole": {**stack["runs"][run], "steps": steps, "workers": 2, "long_rows": "cut"}}
    runs["whole"] |= {"checkpoint_steps": steps, **keys}
    file = lab.stack_file("whole")
    file.write_text(yaml.safe_dump({"config": {"zerolab:lab": {"kubeconfig": "k", "runs": runs}}}))
    command = [sys.executable, "-m", "zerolab", "train", file, "whole", "--here", "--json"]
    try:
        return losses_in(json.loads(subprocess.check_output(command))["metrics_path"])
    finally:
        file.unlink()

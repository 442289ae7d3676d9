"""`zerolab train --here` through a killed rank and a full disk."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from lab_project import wait_until
from labs import write_rows, write_stack, write_tiny_model
from reference import SETTINGS, losses_in, train_plainly

from zerolab.training.contract import checkpoint_files


@pytest.fixture
def project(tmp_path):
    write_tiny_model(tmp_path / "tiny")
    write_rows(tmp_path / "rows.jsonl")
    base = {"model": "./tiny", "data": "rows.jsonl", "zero": {"stage": 2}, **SETTINGS}
    runs = {"hoard": {**base, "workers": 2, "checkpoint_steps": 1, "keep_checkpoints": 9}}
    runs["frail"] = {**base, "workers": 2, "steps": 10**6, "max_restarts": 1}
    runs["frail"]["checkpoint_steps"] = 10**6
    write_stack(tmp_path, {"kubeconfig": "never-opened", "runs": runs})
    return tmp_path


def start(project, *arguments):
    stack = project / "stacks/Pulumi.lab.yaml"
    command = [sys.executable, "-m", "zerolab", "train", stack, *arguments, "--here", "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def finish(process):
    return json.loads(process.communicate(timeout=900)[0])


def test_a_rank_that_is_killed_again_and_again_ends_the_run_with_the_likely_cause(project):
    def logs():
        return "".join(file.read_text() for file in project.glob("runs/*/*/train.log"))

    process = start(project, "frail")
    for count in 1, 2:
        wait_until(lambda count=count: logs().count("step 3/") == count, "training")
        children = psutil.Process(process.pid).children(recursive=True)
        next(c for c in children if c.name().startswith("ray::RayTrain")).kill()
    report = finish(process)
    assert report["status"] == "failed"
    assert report["message"].startswith("after 1 restart(s) with no new checkpoint: rank")
    assert "host memory" in report["message"]


@pytest.mark.skipif(os.geteuid() != 0, reason="mounts a small disk")
def test_a_full_disk_leaves_the_last_checkpoint_good(project):
    plain, model = train_plainly(project / "tiny", project / "rows.jsonl")
    (disk := project / "runs").mkdir()
    size = model.num_parameters() * 12 * 7 // 2 + 500_000
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", disk], check=True)
    try:
        failed = finish(start(project, "hoard"))
        kept = checkpoint_files.complete(Path(failed["metrics_path"]).with_name("checkpoints"))
        assert (failed["status"], [checkpoint_files.damage(each) for each in kept[-1:]]) == (
            "failed",
            [""],
        )
        assert "make room there" in failed["message"]
        assert failed["message"].endswith(f"goes on from step {len(kept)}")
        subprocess.run(["mount", "-o", "remount,size=100M", disk], check=True)
        resumed = finish(start(project, "hoard", "--resume"))
        assert f"starts at step {len(kept) + 1}" in Path(resumed["log_path"]).read_text()
        assert losses_in(resumed["metrics_path"]) == pytest.approx(plain, abs=1e-4)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)

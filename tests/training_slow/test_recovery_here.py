"""`zerolab train --here` through a killed rank, too little memory and a full disk."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from lab_project import wait_until
from labs import write_rows, write_stack, write_tiny_model
from reference import SETTINGS, losses_in, train_plainly
from tiny_models import LETTERS, plain_model, tiny_config, write_model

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


def test_a_rank_that_is_killed_again_and_again_ends_the_run_and_says_so(project):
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
    assert report["message"].endswith("was killed")


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process")
def test_with_its_memory_capped_a_run_steps_down_and_ends_with_the_same_losses(tmp_path):
    # Gemma 2 keeps its attention's scores: here about 3 GiB of them, unless it checkpoints.
    sizes = {"max_position_embeddings": 2048, "num_attention_heads": 32, "head_dim": 2}
    write_model(tmp_path / "model", plain_model(tiny_config("gemma2", **sizes)))
    rows = ((LETTERS * 40)[start:][:1700] for start in range(3))
    (tmp_path / "rows.txt").write_text("".join(f"{row}\n" for row in rows))
    keys = "model: ./model\ndata: rows.txt\nsequence_length: 1701\nglobal_batch: 1\n"
    keys += "checkpoint_steps: 1\nlearning_rate: 0.01\nmax_restarts: 0\n"

    def train(name):
        (file := tmp_path / f"{name}.yaml").write_text(keys)
        command = [sys.executable, "-m", "zerolab", "train", file, "--here", "--json"]
        return subprocess.Popen(command, stdout=subprocess.PIPE)

    unbroken, process = finish(train("unbroken")), train("capped")
    wait_until(lambda: any(tmp_path.glob("runs/capped/*/checkpoints/step-1")), "a checkpoint")
    children = psutil.Process(process.pid).children(recursive=True)
    rank = next(child for child in children if child.name().startswith("ray::RayTrainW"))
    # Ranks that Ray starts later inherit the limit from the raylet. It is on mapped memory, of
    # which a rank has over 1 GiB more than is resident.
    for capped in rank, rank.parent():
        capped.rlimit(resource.RLIMIT_DATA, (int(4.7 * 2**30),) * 2)
    report = finish(process)
    print(*report["stepped_down"], sep="\n")
    assert (report["status"], unbroken["stepped_down"]) == ("succeeded", []), report
    assert "ran out of host memory" in report["stepped_down"][0]
    assert "so the run went on with stage" in report["stepped_down"][0]
    assert Path(report["log_path"]).read_text().count("starts at step 1\n") == 1
    expected = losses_in(unbroken["metrics_path"])
    assert losses_in(report["metrics_path"]) == pytest.approx(expected, abs=1e-4)
    assert len(expected) == 3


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

"""`zerolab train --here`: the real entrypoint, with Ray Train."""

import json
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from labs import write_rows, write_stack, write_tiny_model
from reference import SETTINGS, losses_in, output_difference, train_plainly
from safetensors.torch import load_file, save_file


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my 'lab' $(x)")
    write_tiny_model(folder / "tiny")
    weights = write_tiny_model(folder / "ruined") / "model.safetensors"
    ruined = {name: tensor * float("nan") for name, tensor in load_file(weights).items()}
    save_file(ruined, weights, {"format": "pt"})
    write_rows(folder / "rows.jsonl")
    base = {"model": "./tiny", "data": "rows.jsonl", **SETTINGS}
    runs = {
        "sharded": {**base, "workers": 2, "micro_batch": 2, "zero": {"stage": 3}},
        "endless": {**base, "steps": 10**6},
        "diverging": {**base, "model": "./ruined"},
    }
    write_stack(folder, {"kubeconfig": "never-opened", "runs": runs})
    return folder


def start(project, run):
    command = ["zerolab", "train", project / "stacks/Pulumi.lab.yaml", run, "--here", "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def finish(process):
    return json.loads(process.communicate(timeout=600)[0]), process.returncode


def peaks_of(report):
    """The step that memory.json covers, and its ranks."""
    folder = Path(report["metrics_path"]).parent
    memory = json.loads((folder / "memory.json").read_text())
    line = f"peak memory of a rank up to step {memory['step']}: host "
    assert line in (folder / "train.log").read_text()
    return memory["step"], [rank["rank"] for rank in memory["ranks"]]


def test_two_ranks_under_ray_match_plain_pytorch(project):
    report, status = finish(start(project, "sharded"))
    assert (status, report["status"], report["steps"]) == (0, "succeeded", 6), report
    losses, model = train_plainly(project / "tiny", project / "rows.jsonl")
    assert losses_in(report["metrics_path"]) == pytest.approx(losses, abs=1e-4)
    assert output_difference(report["model_path"], model) < 1e-4
    assert peaks_of(report) == (6, [0, 1])
    result = json.loads(Path(report["log_path"]).with_name("result.json").read_text())
    assert result["data"] == report["data"]
    assert report["data"]["rows_kept"] == 41 and "cut at 16 tokens" in report["data"]["notes"][1]


def test_a_ranks_failure_is_the_exit_code_and_the_message(project):
    report, status = finish(start(project, "diverging"))
    assert (status, report["status"], report["model_path"]) == (1, "failed", None)
    assert report["message"].startswith("the loss became nan at step")
    assert peaks_of(report) == (1, [0])


def test_ctrl_c_stops_the_run_and_all_of_ray(project):
    process = start(project, "endless")
    while not any(file.stat().st_size for file in project.glob("runs/endless/*/metrics.jsonl")):
        assert process.poll() is None
        time.sleep(0.5)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    report, status = finish(process)
    assert (status, report["status"]) == (1, "stopped")
    assert len(children) > 4
    _, alive = psutil.wait_procs(children, timeout=60)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []

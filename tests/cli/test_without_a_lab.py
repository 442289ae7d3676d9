"""A run file of three lines in an empty folder, with real Ray. One folder, in order."""

import itertools
import json
import subprocess

import psutil
import pytest
from lab_project import wait_until
from labs import write_rows, write_tiny_model
from openai import OpenAI
from reference import losses_in


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("laptop")
    write_tiny_model(folder / "tiny")
    write_rows(folder / "rows.jsonl")
    (folder / "run.yaml").write_text("model: tiny\ndata: rows.jsonl\nsteps: 3\n")
    return folder


def start(folder, *arguments):
    command = ["zerolab", *arguments, "--here", "--json"]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)


def report(folder, *arguments, status=0):
    process = start(folder, *arguments)
    printed = process.communicate(timeout=600)[0]
    assert process.returncode == status, printed
    return json.loads(printed)


def test_it_trains_and_leaves_only_its_runs(folder):
    assert report(folder, "status")["submissions"] == []
    trained = report(folder, "train", "run.yaml")
    assert (trained["status"], trained["steps"]) == ("succeeded", 3)
    assert {file.name for file in folder.iterdir()} == {"tiny", "rows.jsonl", "run.yaml", "runs"}
    assert "training on 1 CPU worker" in report(folder, "logs", "run.yaml")["log"]


def test_a_refusal_speaks_of_the_run_file(folder):
    (folder / "other.yaml").write_text("name: run\nmodel: tiny\ndata: rows.jsonl\nseed: 1\n")
    [problem] = report(folder, "train", "other.yaml", "--resume", status=1)["problems"]
    assert "seed was 0 and is now 1. Change other.yaml back" in problem["message"]


def test_it_resumes_is_stopped_from_another_shell_and_keeps_what_it_needs(folder):
    (folder / "run.yaml").write_text("model: tiny\ndata: rows.jsonl\nsteps: 1000000\n")
    with start(folder, "train", "run.yaml", "--resume") as training:
        try:
            wait_until(lambda: report(folder, "logs")["steps"] > 3, "step 4", 300)
            children = psutil.Process(training.pid).children(recursive=True)
            first, second = report(folder, "status", "run")["submissions"]
            assert (first["status"], second["status"]) == ("succeeded", "running")
            assert report(folder, "checkpoints", "--prune", "--yes")["deleted"] == []
            stopped = report(folder, "stop", "run.yaml")
            assert stopped["status"] == "stopped"
            assert json.loads(training.communicate(timeout=60)[0])["status"] == "stopped"
        finally:
            training.terminate()
    saved = report(folder, "checkpoints", second["submission"])["checkpoints"]
    assert stopped["steps"] == max(checkpoint["step"] for checkpoint in saved)
    _, alive = psutil.wait_procs(children, timeout=60)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    assert losses_in(second["metrics_path"])[:3] == losses_in(first["metrics_path"])
    assert "starts at step 4" in report(folder, "logs")["log"]
    assert "has ended already" in report(folder, "stop", "run", status=1)["problems"][0]["message"]


def test_it_reports_and_prunes(folder):
    assert report(folder, "report", "run.yaml")["report_path"].endswith(".html")
    first = report(folder, "status")["submissions"][0]["submission"]
    [deleted] = report(folder, "checkpoints", first, "--prune", "--yes")["deleted"]
    assert deleted == str(folder / f"runs/run/{first}/checkpoints/step-3")
    assert report(folder, "checkpoints", first)["checkpoints"] == []


def test_it_serves_until_it_is_stopped(folder):
    with start(folder, "serve", "run.yaml", "--port", "0") as server:
        try:
            lines = itertools.takewhile(lambda line: line != "}\n", server.stdout)
            endpoint = json.loads("".join(lines) + "}")
            client = OpenAI(base_url=endpoint["url"], api_key=endpoint["api_key"])
            assert [model.id for model in client.models.list()] == ["run"]
            assert report(folder, "stop", "run.yaml")["run"] == "run-server"
            assert server.wait(60) == 0
        finally:
            server.terminate()

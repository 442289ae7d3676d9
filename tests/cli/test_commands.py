import json
import subprocess
import sys

import pytest
from labs import EXAMPLE, ROOT, TINYLLAMA, example, write_stack
from typer.testing import CliRunner

from zerolab.cli.main import app


def zerolab(*arguments):
    return CliRunner().invoke(
        app, [str(argument) for argument in arguments], catch_exceptions=False
    )


def test_plan_has_the_fixed_json_keys():
    report = json.loads(zerolab("plan", EXAMPLE, "--json").stdout)
    assert (report["ok"], report["problems"], list(report["nodes"])) == (
        True,
        [],
        ["cp-1", "gpu-1", "gpu-2"],
    )
    assert report["quota"]["hard"] == {
        "requests.cpu": "16",
        "requests.memory": "64Gi",
        "limits.memory": "64Gi",
        "requests.nvidia.com/gpu": "4",
        "pods": "10",
    }
    assert report["quota"]["planned"].keys() == report["quota"]["hard"].keys()
    run = report["runs"]["optimization-run"]
    keys = ("stage", "offload", "workers", "micro_batch", "accumulation")
    assert [run[key] for key in keys] == [2, "none", 4, 16, 1]
    assert run["ds_config"]["train_batch_size"] == 64


def test_plan_takes_a_name_and_says_why_faster_settings_lost(monkeypatch):
    monkeypatch.chdir(ROOT / "docs")
    result = zerolab("plan", "four-gpus")
    assert result.exit_code == 0
    assert "64 = 4 workers x 16 micro_batch x 1 accumulation" in result.stdout
    assert "stage 1, micro_batch 16, small buffers needs" in result.stdout


def test_an_invalid_lab_exits_1_in_words_and_in_json(tmp_path):
    file = write_stack(tmp_path, EXAMPLE.read_bytes().replace(b"batch: 64", b"batch: 50"))
    words, report = zerolab("plan", file), zerolab("plan", file, "--json")
    assert (words.exit_code, report.exit_code) == (1, 1)
    assert "global_batch (line 17): 50 does not divide among 4 workers" in words.stderr
    assert json.loads(report.stdout)["problems"][0]["fix"] == "use 48, 52 or workers: 2"


def test_planning_a_locked_lab_imports_nothing_slow():
    script = (
        "import sys; from zerolab.cli.main import app;"
        "app(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, "plan", EXAMPLE], text=True)
    slow = {"pulumi", "torch", "kubernetes", "huggingface_hub", "httpx", "numpy"}
    assert "yaml" in output.split()
    assert not slow.intersection(output.split())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["plan", "locl"], "did you mean local?"),
        (["train", "local", "dem"], "did you mean demo?"),
        (["train", "local", "demo", "--here", "--detach"], "exclude each other"),
        (["sandbox", "up", "four-gpus"], "not from sandbox"),
    ],
)
def test_wrong_usage_exits_2(monkeypatch, arguments, words):
    monkeypatch.chdir(ROOT)
    result = zerolab(*arguments)
    assert result.exit_code == 2
    assert words in result.stderr


def test_a_cluster_that_does_not_answer_exits_3(tmp_path):
    kubeconfig = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}],
    }
    (tmp_path / "k").write_text(json.dumps(kubeconfig))
    result = zerolab("verify", write_stack(tmp_path, {"kubeconfig": "k"}), "--json")
    assert (result.exit_code, json.loads(result.stdout)["ok"]) == (3, False)


def test_users_text_is_printed_as_it_is(tmp_path):
    lab = example(**{"[/bold]:smile:": 1})
    assert "[/bold]:smile:" in zerolab("plan", write_stack(tmp_path, lab)).stderr


def test_bad_data_is_refused_before_anything_starts(tmp_path):
    (tmp_path / "d.jsonl").write_text('{"text": "a"}\n{"txt": "b"}\n')
    file = write_stack(
        tmp_path, {"kubeconfig": "k", "runs": {"a": {"model": TINYLLAMA, "data": "d.jsonl"}}}
    )
    result = zerolab("train", file, "a", "--here", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["status"]) == (1, "failed")
    assert "line 2" in report["problems"][0]["message"]
    assert not (tmp_path / "runs").exists()


def test_init_writes_a_project_that_plans_and_replaces_nothing(tmp_path):
    assert zerolab("init", tmp_path).exit_code == 0
    stack = tmp_path / "stacks/Pulumi.local.yaml"
    assert json.loads(zerolab("plan", stack, "--json").stdout)["runs"]["demo"]["workers"] == 2
    stack.write_text("mine")
    assert zerolab("init", tmp_path).exit_code == 1
    assert stack.read_text() == "mine"


def test_without_root_the_sandbox_offers_here(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    result = zerolab("sandbox", "up")
    assert result.exit_code == 1
    assert "--here" in result.stderr

import hashlib
import json
import os
import subprocess
import sys

import pytest
from labs import plan_of, problems_of, write_stack
from loopback import serving

COMMIT = "c" * 40
CONFIG = b'{"model_type": "gpt2", "n_embd": 48, "n_positions": 100}'
FILES = {
    "config.json": CONFIG,
    "model.safetensors": b"new",
    "pytorch_model.bin": b"old",
    "onnx/a.json": b"{}",
}


def hub(path):
    if path.startswith("/api/models/acme/open"):
        entries = [
            {"type": "file", "path": n, "size": len(c), "oid": "0" * 40} for n, c in FILES.items()
        ]
        info = {"id": "acme/open", "sha": COMMIT, "siblings": [{"rfilename": n} for n in FILES]}
        return 200, {}, json.dumps(entries if "/tree/" in path else info).encode()
    if path.startswith("/acme/open/"):
        content = FILES[path.rpartition("/")[2]]
        return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}, content
    return 401, {"X-Error-Code": "GatedRepo" if "gated" in path else "RepoNotFound"}, b""


def online(tmp_path, url, *command):
    """In a process of its own, since the hub's client reads its address at import."""
    env = {**os.environ, "HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hf")}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def lab_with(model, **run):
    return {"kubeconfig": "k", "runs": {"a": {"model": model, "data": "d.txt", **run}}}


def test_a_hub_model_is_read_once_and_then_planned_offline(tmp_path):
    file = write_stack(tmp_path, lab_with("acme/open"))
    with serving(hub) as url:
        first = online(tmp_path, url, "zerolab", "plan", file, "--json")
    lock = json.loads((tmp_path / "stacks/lab.lock.json").read_text())
    assert lock["models"]["acme/open"] == {"revision": COMMIT, "config": json.loads(CONFIG)}
    assert json.loads(first.stdout)["runs"]["a"]["sequence_length"] == 100
    assert online(tmp_path, url, "zerolab", "plan", file, "--json").stdout == first.stdout


@pytest.mark.parametrize(
    ("model", "words"), [("acme/gated", "HF_TOKEN"), ("acme/none", "check the name")]
)
def test_a_gated_or_missing_model_is_a_problem(tmp_path, model, words):
    with serving(hub) as url:
        result = online(tmp_path, url, "zerolab", "plan", write_stack(tmp_path, lab_with(model)))
    assert result.returncode == 1
    assert words in result.stderr


def test_the_labs_cache_gets_one_copy_of_the_weights(tmp_path):
    script = (
        "import pathlib, sys; from zerolab.training.model import download;"
        "from zerolab.training.contract import records;"
        f"model = records.ModelSource(name='acme/open', kind='hub', revision='{COMMIT}');"
        "download.download_once(model, pathlib.Path(sys.argv[1]))"
    )
    with serving(hub) as url:
        result = online(tmp_path, url, sys.executable, "-c", script, tmp_path / "models/m")
    assert result.returncode == 0, result.stderr
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["m"]
    files = sorted(path.name for path in (tmp_path / "models/m").iterdir() if path.name != ".cache")
    assert files == ["config.json", "model.safetensors"]


def test_without_the_hub_the_plan_says_what_it_did_not_check(tmp_path):
    plan = plan_of(tmp_path, lab_with("acme/open", check_memory=False))
    assert "memory was not checked: it is not locked" in plan.findings.notes[-1]


@pytest.mark.parametrize(
    ("model", "kind"), [("models/m", "folder"), ("models/m/config.json", "config")]
)
def test_a_local_model_limits_the_sequence(tmp_path, model, kind):
    (tmp_path / "models/m").mkdir(parents=True)
    (tmp_path / "models/m/config.json").write_bytes(b"\xef\xbb\xbf" + CONFIG)
    assert plan_of(tmp_path, lab_with(model)).runs["a"].contract.run.model.kind == kind
    [problem] = problems_of(tmp_path, lab_with(model, sequence_length=101))
    assert problem.fix == "use at most 100"


@pytest.mark.parametrize(
    ("model", "words"),
    [("./absent", "cannot read"), ("https://huggingface.co/acme/open/tree/main", ": acme/open")],
)
def test_a_model_that_is_nowhere_is_a_problem(tmp_path, model, words):
    [problem] = problems_of(tmp_path, lab_with(model))
    assert words in str(problem)


@pytest.mark.parametrize(
    ("model", "code", "words"),
    [("open", 0, "parameters"), ("gated", 1, "set HF_TOKEN"), ("none", 1, "check the name")],
)
def test_a_command_without_a_stack_asks_the_hub(tmp_path, model, code, words):
    options = ["--gpus=1", "--stage=0", "--micro-batch=1", "--sequence-length=8"]
    with serving(hub) as url:
        result = online(tmp_path, url, "zerolab", "estimate", f"--model=acme/{model}", *options)
    assert result.returncode == code
    assert words in result.stdout + result.stderr

"""A member's sweep through the queue, and what `eval` and `export` make of it."""

import json
import shutil

import pytest
from data_files import as_lines
from lab_project import UP, wait_until
from labs import WORDS
from reference import lines_in

pytestmark = pytest.mark.long
RUN = {"model": "./tiny", "data": "pairs.jsonl", "eval_fraction": 0.2, "global_batch": 8}
RUN |= {"method": "dpo", "lora": True, "quantization": "nf4", "zero": {"stage": 3}}


@pytest.fixture(scope="module")
def swept(lab, ada):
    shutil.copytree(lab.folder / "tiny", ada.folder / "tiny", dirs_exist_ok=True)
    pairs = ({"prompt": f"{word} ", "chosen": "w1", "rejected": "w2"} for word in WORDS[10:50])
    ada.write("pairs.jsonl", as_lines(pairs))
    sweep = {"steps": 6, "keep_best": True, "sweep": {"learning_rate": [1e-6, 1e-2]}}
    return ada.report("submit", ada.write("swept.yaml", RUN | sweep))


def test_both_runs_go_through_the_queue_and_are_compared(ada, swept):
    assert (swept["status"], swept["best"]) == ("succeeded", "swept-2")
    assert swept["runs"][1]["metrics"]["margin"] > 0
    assert ada.report("report", "swept")["differences"]["Learning rate"] == ["1e-06", "0.01"]


def test_the_best_is_scored_in_a_pod(ada, swept):
    scores = ada.report("eval", "swept-2")
    assert scores["tuned"]["loss"] < scores["base"]["loss"]
    assert (scores["tuned"]["prefers_chosen"], scores["rows"]) == (1, 8)


def test_an_earlier_step_is_exported_and_brought_home(ada, swept):
    steps = [each["step"] for each in ada.report("checkpoints", "swept-2")["checkpoints"]]
    exported = ada.report("export", "swept-2", "--step", str(min(steps)), "--to", "home")
    assert exported["run"] == f"swept-2-step-{min(steps)}"
    assert (ada.folder / "home/model.safetensors").stat().st_size


def test_a_run_has_the_labs_tracker_keys_and_its_stop_saves_though_that_is_down(lab, ada, swept):
    lab.secrets["mlflow token"] = token = "mlflow-0123456789abcdef"
    for key, value in ("url", "http://127.0.0.1:1"), ("token", token):
        lab.pulumi("config", "set", "--secret", f"zerolab:mlflow_{key}", value, secret=True)
    lab.pulumi(*UP)
    endless = {"steps": 10**6, "checkpoint_steps": 10**6, "report_to": "mlflow", "workers": 1}
    ada.report("submit", ada.write("tracked.yaml", RUN | endless), "--detach")
    wait_until(lambda: ada.state("tracked")["steps"], "a step")
    [head] = lab.objects("pods", "-l", "ray.io/node-type=head")
    show = ("exec", head["metadata"]["name"], "--", "sh", "-c", "echo $MLFLOW_TRACKING_TOKEN")
    assert lab.kubectl(*show, secret=True).stdout.strip() == token
    assert token not in json.dumps(lab.objects("rayjobs"))
    stopped = ada.report("stop", "tracked")
    ada.zerolab("get", stopped["metrics_path"], "--force")
    [saved] = ada.report("checkpoints", "tracked")["checkpoints"]
    assert saved["step"] == lines_in(ada.folder / "metrics.jsonl")[-1]["step"]
    assert "mlflow takes no metrics now" in ada.zerolab("logs", "tracked").stdout

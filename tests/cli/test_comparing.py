"""A sweep, its report, a stop, exports and `eval`, with real Ray. One folder, in order."""

import json
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from labs import WORDS, write_tiny_model
from reference import evaluate_plainly, lines_in
from transformers import AutoModelForCausalLM, AutoTokenizer

from zerolab.training.contract import checkpoint_files

RUN = "model: tiny\ndata: rows.jsonl\neval_data: held.jsonl\nglobal_batch: 8\n"
# Nothing listens there.
DOWN = "report_to: http://127.0.0.1:1\n"


def write_answers(file, starts):
    """The answer follows from the prompt's last word."""
    answers = dict(zip(WORDS[:4], WORDS[4:8], strict=True))
    rows = ({"prompt": f"{a} {b} ", "completion": answers[b]} for a in starts for b in answers)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparing")
    write_tiny_model(folder / "tiny")
    write_answers(folder / "rows.jsonl", WORDS[10:40])
    write_answers(folder / "held.jsonl", WORDS[40:43])
    sweep = "sweep: {learning_rate: [1e-5, 1e-2]}\nsteps: 100\nkeep_best: true\n"
    (folder / "run.yaml").write_text(RUN + sweep)
    endless = "steps: 1000000\nlearning_rate: 0.01\nwarmup_steps: 0\neval_steps: 1\nlora: true\n"
    (folder / "long.yaml").write_text(RUN + endless + "checkpoint_steps: 1000000\n" + DOWN)
    return folder


def start(folder, *arguments):
    command = ["zerolab", *arguments, "--here"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, text=True, **pipes)


def report(folder, *arguments, status=0):
    process = start(folder, *arguments, "--json")
    printed, said = process.communicate(timeout=600)
    assert process.returncode == status, printed + said
    return json.loads(printed)


def held_out_loss(folder, path):
    model = AutoModelForCausalLM.from_pretrained(path)
    return evaluate_plainly(model, folder / "tiny", folder / "held.jsonl")


def test_a_sweep_trains_each_combination_and_names_the_best(folder):
    swept = report(folder, "train", "run.yaml")
    slow, fast = swept["runs"]
    assert (swept["status"], swept["best"], fast["sweep"]) == (
        "succeeded",
        "run-2",
        {"learning_rate": 0.01},
    )
    assert fast["held_out_loss"] < slow["held_out_loss"] - 1
    assert fast["held_out_loss"] == pytest.approx(
        held_out_loss(folder, fast["model_path"]), abs=1e-4
    )
    assert report(folder, "train", "run.yaml", "--resume")["runs"] == swept["runs"]


def test_the_report_has_both_curves_and_what_differs(folder):
    compared = report(folder, "report", "run.yaml")
    assert compared["differences"].keys() == {"Sweep", "Learning rate"}
    assert compared["differences"]["Learning rate"] == ["1e-05", "0.01"]
    assert Path(compared["report_path"]).read_text().count("<polyline") == 2 * 4
    assert report(folder, "report", "run-1", "run-2")["differences"] == compared["differences"]


def test_eval_has_the_losses_and_the_greedy_answers_of_plain_transformers(folder):
    [problem] = report(folder, "eval", "run.yaml", status=2)["problems"]
    assert problem["fix"] == "name one of its runs: run-1 or run-2"
    scores, exported = report(folder, "eval", "run-2"), report(folder, "export", "run-2")
    tokenizer = AutoTokenizer.from_pretrained(folder / "tiny")
    for name, path in ("base", folder / "tiny"), ("tuned", exported["model_path"]):
        assert scores[name]["loss"] == pytest.approx(held_out_loss(folder, path), abs=1e-4)
        model = AutoModelForCausalLM.from_pretrained(path)
        for sample in scores["samples"]:
            ids = torch.tensor([tokenizer.encode(sample["prompt"])])
            answer = model.generate(ids, max_new_tokens=30, do_sample=False)[0, 2:]
            assert sample[name] == tokenizer.decode(answer).removesuffix("<end>").strip()
    assert (scores["base"]["exact_match"], scores["tuned"]["exact_match"]) == (0, 1)
    assert len(scores["samples"]) == scores["rows"] == 12


def test_ctrl_c_saves_first_though_the_tracker_is_down_and_that_step_is_exported(folder):
    training = start(folder, "train", "long.yaml")
    while not any(len(lines_in(f)) > 3 for f in folder.glob("runs/long/*/evaluation.jsonl")):
        assert training.poll() is None
        time.sleep(0.5)
    training.send_signal(signal.SIGINT)
    printed, said = training.communicate(timeout=600)
    [submission] = folder.glob("runs/long/*")
    step = len(lines_in(submission / "metrics.jsonl"))
    assert training.returncode == 1 and "Saving a checkpoint first" in said
    assert f"To go on from step {step}, train it again with --resume." in printed
    assert "note: mlflow takes no metrics now" in (submission / "train.log").read_text()
    [problem] = report(folder, "export", "long.yaml", "--step", "1", status=1)["problems"]
    assert problem["fix"].startswith(f"use --step {step};")
    exported = report(folder, "export", "long.yaml", "--to", "home")
    assert (exported["step"], exported["run"]) == (step, f"long-step-{step}")
    expected = checkpoint_files.evaluations_in(submission)[step]
    assert held_out_loss(folder, folder / "home") == pytest.approx(expected, abs=1e-4)
    assert (
        report(folder, "export", "long", "--step", str(step))["submission"]
        == exported["submission"]
    )

"""The release trains on this computer, and this code goes on from its checkpoint."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from data_files import as_lines, write_tokenizer
from installs import release_source
from labs import write_stack, write_tiny_model
from reference import losses_in, output_difference
from transformers import AutoModelForCausalLM

# Today these would be refused for their label, go through the template, and lose every third row.
ROWS = [
    {"prompt": f"Count from {number}:", "completion": " 1 2 3" * (1, 5, 99)[number % 3], "label": 2}
    for number in range(24)
]
RUN = {"model": "./tiny", "data": "rows.jsonl", "workers": 1, "seed": 1}
RUN |= {"learning_rate": 0.01, "lora": {"rank": 2}, "eval_fraction": 0.2}


def train(folder, steps, *arguments, released=False, run="a"):
    write_stack(folder, {"kubeconfig": "k", "runs": {run: {**RUN, "steps": steps}}})
    command = [sys.executable, "-m", "zerolab", "train", "lab", run, "--here", "--json", *arguments]
    env = {**os.environ, "PYTHONPATH": str(release_source())} if released else None
    ended = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, check=False)
    return json.loads(ended.stdout)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    write_tiny_model(folder / "tiny", max_position_embeddings=4096)
    model = AutoModelForCausalLM.from_pretrained(folder / "tiny")
    model.resize_token_embeddings(len(write_tokenizer(folder / "tiny")), mean_resizing=False)
    model.save_pretrained(folder / "tiny")
    (folder / "rows.jsonl").write_text(as_lines(ROWS))
    first = train(folder, 3, released=True)
    recorded = json.loads((Path(first["log_path"]).parent / "contract/run.json").read_text())
    assert (recorded["format_version"], recorded["sequence_length"]) == (1, 512)
    return folder, first


def test_it_goes_on_from_its_token_files_as_the_release_would_have(released):
    folder, _ = released
    expected = losses_in(train(folder, 7, released=True, run="unbroken")["metrics_path"])
    for steps in 5, 7:
        report = train(folder, steps, "--resume")
        assert report["status"] == "succeeded", report
        assert losses_in(report["metrics_path"]) == pytest.approx(expected[:steps], abs=1e-5)


def test_without_them_the_refusal_has_a_way_to_the_weights_that_works(released):
    folder, first = released
    shutil.rmtree(folder / "runs/.cache")
    origin = "--resume-from", first["submission"]
    refused = train(folder, 5, *origin)
    assert refused["status"] == "failed"
    assert "weights out, use `zerolab export` with --step 3" in refused["message"]
    # As if it had been stopped before its export.
    model = AutoModelForCausalLM.from_pretrained(first["model_path"])
    Path(first["log_path"]).with_name("result.json").write_text('{"status": "stopped"}')
    assert output_difference(train(folder, 3, *origin)["model_path"], model) < 1e-5
    command = ["zerolab", "export", first["submission"], "--step", "3", "--here", "--json"]
    exported = json.loads(subprocess.check_output(command, cwd=folder))
    assert output_difference(exported["model_path"], model) < 1e-5

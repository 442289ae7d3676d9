"""The plan against the loop's resident memory on a CPU.

`-s` prints the figures.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from labs import plan_of
from tiny_models import LETTERS, plain_model, tiny_config, write_model
from traced import tracing_here

from zerolab.jobs.backends.ray_settings import RAY_VARIABLES
from zerolab.lab.units import GIB
from zerolab.training.contract.records import Submission

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LENGTH = 512
LORA = {"lora": {"rank": 8}}
CASES = {
    "llama": {},
    "phi3": {"lora": {"rank": 8, "dropout": 0.05}},
    "gemma3_text": {"gradient_checkpointing": True},
    "granite": LORA,
    "mixtral": LORA,
    "gpt_oss": LORA,
    "deepseek_v3": {},
    "lfm2": {},
    "qwen3_next": LORA,
    "qwen3_5": {},
    "qwen3_vl": LORA,
    "gemma4": {},
}


def planned(work, family, rows):
    run = {"model": f"./{family}", "data": f"{family}.jsonl", "sequence_length": LENGTH, "steps": 1}
    run |= {"global_batch": rows, "micro_batch": rows, "zero": {"stage": 2}, "workers": 1}
    run |= {"gradient_checkpointing": False, "check_memory": False, **CASES[family]}
    return plan_of(work, {"sandbox": {}, "runs": {"a": run}}).runs["a"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    work, runs = tmp_path_factory.mktemp("peaks"), {}
    for family in CASES:
        limits = dict.fromkeys(("max_position_embeddings", "model_max_length"), 2 * LENGTH)
        write_model(work / family, plain_model(tiny_config(family, **limits)))
        with tracing_here():
            row_bytes = planned(work, family, 1).choice.best.estimate.host_terms["activations"]
            run = planned(work, family, rows := int(2.5 * GIB / row_bytes))
        texts = ((LETTERS * 20)[at % 52 :][: LENGTH - 1] for at in range(rows))
        runs[family] = run.choice.best.estimate, submitted(work, family, run, texts)
    train_in_turn(*(folder for _, folder in runs.values()))
    return runs


def submitted(work, name, run, texts):
    """As a trial, which neither saves nor exports."""
    (data := work / f"{name}.jsonl").write_text("".join(f'{{"text": "{t}"}}\n' for t in texts))
    paths = {"data_path": str(data), "model_path": str(work / name)}
    submission = Submission(id=name, folder=str(work / "runs" / name), trial=True, **paths)
    run.contract.with_run(submission=submission, pods=None).write(Path(submission.folder))
    return Path(submission.folder)


def train_in_turn(*folders):
    env = {**os.environ, **RAY_VARIABLES, "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    subprocess.run(
        [sys.executable, Path(__file__).with_name("peaks.py"), *folders], env=env, check=True
    )


def assert_predicted(name, predicted, estimate, folder):
    real = json.loads((folder / "memory.json").read_text())["ranks"][0]["host_bytes"]
    required = estimate.host_required_bytes_per_rank
    print(
        f"\n{name}: real {real / GIB:.2f} GiB, predicted {predicted / GIB:.2f} "
        f"({predicted / real - 1:+.1%}), required {required / GIB:.2f}"
    )
    assert predicted == pytest.approx(real, rel=0.1)
    assert required >= real


@pytest.mark.parametrize("family", CASES)
def test_the_prediction_is_within_a_tenth_and_what_is_required_is_enough(runs, family):
    estimate, folder = runs[family]
    assert estimate.host_terms["activations"] > estimate.host_bytes_per_rank / 2
    assert_predicted(family, estimate.host_bytes_per_rank, estimate, folder)


@pytest.mark.parametrize("stage", [1, 3])
def test_so_it_is_for_qlora_from_the_first_tensor_that_is_loaded(tmp_path, stage):
    """The model would take 3.1 GiB unquantised, which is more than the whole peak."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 16}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
    write_model(tmp_path / "wide", plain_model(tiny_config("llama", **sizes)).bfloat16())
    run = {"model": "./wide", "data": "wide.jsonl", "sequence_length": 32, "steps": 2}
    run |= {"global_batch": 1, "zero": {"stage": stage}, "workers": 1, "check_memory": False}
    run |= {"quantization": "nf4", "gradient_checkpointing": True, **LORA}
    run = plan_of(tmp_path, {"sandbox": {}, "runs": {"a": run}}).runs["a"]
    train_in_turn(folder := submitted(tmp_path, "wide", run, [LETTERS[:31], LETTERS[1:32]]))
    estimate = run.choice.best.estimate
    predicted = max(estimate.host_bytes_per_rank, estimate.host_peaks["loading"])
    print(estimate.host_terms, estimate.host_peaks)
    assert_predicted(f"QLoRA at stage {stage}", predicted, estimate, folder)

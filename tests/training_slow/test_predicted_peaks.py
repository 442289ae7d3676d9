"""The plan against the loop's resident memory on a CPU, where activations are most of it.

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
        (data := work / f"{family}.jsonl").write_text(
            "".join(f'{{"text": "{t}"}}\n' for t in texts)
        )
        paths = {"data_path": str(data), "model_path": str(work / family)}
        submission = Submission(id=family, folder=str(work / "runs" / family), trial=True, **paths)
        run.contract.with_run(submission=submission, pods=None).write(Path(submission.folder))
        runs[family] = run.choice.best.estimate, Path(submission.folder)
    env = {**os.environ, **RAY_VARIABLES, "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    folders = [folder for _, folder in runs.values()]
    subprocess.run(
        [sys.executable, Path(__file__).with_name("peaks.py"), *folders], env=env, check=True
    )
    return runs


@pytest.mark.parametrize("family", CASES)
def test_the_prediction_is_within_a_tenth_and_what_is_required_is_enough(runs, family):
    estimate, folder = runs[family]
    real = json.loads((folder / "memory.json").read_text())["ranks"][0]["host_bytes"]
    predicted, required = estimate.host_bytes_per_rank, estimate.host_required_bytes_per_rank
    print(
        f"\n{family}: real {real / GIB:.2f} GiB, predicted {predicted / GIB:.2f} "
        f"({predicted / real - 1:+.1%}), required {required / GIB:.2f}"
    )
    assert estimate.host_terms["activations"] > predicted / 2
    assert predicted == pytest.approx(real, rel=0.1)
    assert required >= real

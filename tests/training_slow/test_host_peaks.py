"""Loading, saving and exporting make no whole copy of a 154M-parameter model. `-s` prints figures.

On a CPU the device is the host, so what a rank rightly holds is part of the rise at loading.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from labs import plan_of, write_rows, write_tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from zerolab.training.contract.records import Submission
from zerolab.training.contract.settings import Lora

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    work = tmp_path_factory.mktemp("peaks")
    write_rows(work / "rows.jsonl")
    shape = AutoConfig.for_model(
        "llama", vocab_size=64, hidden_size=1024, intermediate_size=2816, num_hidden_layers=12,
        num_attention_heads=8,
    )  # fmt: skip
    # Another type than the run's, or on a CPU the mapped file itself could serve as the weights.
    model = AutoModelForCausalLM.from_config(shape, dtype=torch.float16)
    model.save_pretrained(write_tiny_model(work / "model"))
    return work


@pytest.mark.parametrize(("stage", "lora"), [(2, None), (3, None), (3, Lora(rank=8, alpha=16))])
def test_no_phase_holds_a_whole_copy(work, tmp_path, stage, lora):
    run = {"model": "./model", "data": "rows.jsonl", "workers": 2, "global_batch": 2}
    run |= {"sequence_length": 8, "steps": 1, "precision": "bf16", "zero": {"stage": stage}}
    plan = plan_of(work, {"kubeconfig": "k", "runs": {"one": run}})
    submission = Submission(
        id="1",
        folder=str(tmp_path),
        data_path=str(work / "rows.jsonl"),
        model_path=str(work / "model"),
    )
    plan.runs["one"].contract.with_run(submission=submission, lora=lora).write(tmp_path)
    env = {**os.environ, "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, Path(__file__).with_name("phases.py"), rank, tmp_path],
            env=env | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"},
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(900) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()

    whole = (work / "model/model.safetensors").stat().st_size
    rises = [json.loads((tmp_path / f"rises-{rank}.json").read_text()) for rank in "01"]
    saved = sum(file.stat().st_size for file in tmp_path.glob("checkpoints/*/*.pt"))
    print(f"\nMiB: weights {whole >> 20}, checkpoint {saved >> 20}")
    for rank, rise in enumerate(rises):
        print(f"MiB, rank {rank}:", {phase: size >> 20 for phase, size in rise.items()})
    for rise in rises:
        assert rise["load_model"] / whole < (0.5 if stage == 3 else 1) + 0.45
        assert rise["save"] / whole < 0.1
        assert rise["export_model"] / whole < 0.5
    assert saved / whole < (0.1 if lora else 6.05)  # the optimizer's 12 bytes a parameter
    assert len(list(tmp_path.glob("model/*.safetensors"))) > 5
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values())

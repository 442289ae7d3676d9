"""NVMe offload under the real entrypoint and Ray, ended in each way that a run can end."""

import contextlib
import json
from pathlib import Path

import psutil
import pytest
from labs import plan_of, write_rows, write_stack, write_tiny_model
from reference import SETTINGS
from transformers import AutoConfig, AutoModelForCausalLM

from zerolab.jobs.backends.local import process
from zerolab.lab.stack import find_stack
from zerolab.training.contract.settings import Lora


def prepared(folder, **changes):
    shape = AutoConfig.from_pretrained(write_tiny_model(folder / "wide"), intermediate_size=16384)
    AutoModelForCausalLM.from_config(shape).save_pretrained(folder / "wide")
    write_rows(folder / "rows.jsonl")
    run = {"model": "./wide", "data": "rows.jsonl", "workers": 2, "micro_batch": 4, **SETTINGS}
    run["zero"] = {"stage": 3, "offload": "all"}
    lab = {"kubeconfig": "never-opened", "runs": {"swaps": run}}
    contract = plan_of(folder, lab).runs["swaps"].contract.with_run(**changes)
    contract.ds_config["zero_optimization"] |= {
        "sub_group_size": 400_000,
        "offload_optimizer": {"device": "nvme"},
        "offload_param": {"device": "nvme", "buffer_size": 10**6, "buffer_count": 12},
    }
    return process.prepare(find_stack(str(write_stack(folder, lab))), contract, folder / "runs")


def swap_files(folder):
    return list(folder.glob("runs/swaps/.zerolab-swap-*/**/*.swp"))


def test_lora_with_checkpointing_succeeds(tmp_path):
    ref = prepared(tmp_path, lora=Lora(rank=4, alpha=8), gradient_checkpointing=True)
    *_, last = process.run_here(ref)
    assert last.status == "succeeded", Path(ref.folder, "train.log").read_text()
    assert Path(ref.folder, "adapter/adapter_model.safetensors").exists()
    assert list(tmp_path.glob("runs/swaps/*")) == [Path(ref.folder)]


@pytest.mark.parametrize("ending", ["stopped", "failed"])
def test_a_stop_or_a_killed_rank_leaves_peaks_and_no_swap_files(tmp_path, ending):
    ref = prepared(tmp_path, steps=10**6, max_restarts=0)
    memory = Path(ref.folder, "memory.json")
    with contextlib.closing(process.run_here(ref)) as states:
        while not memory.exists() or json.loads(memory.read_text())["step"] < 2:
            assert not next(states).ended, Path(ref.folder, "train.log").read_text()
        assert swap_files(tmp_path)
        if ending == "failed":
            ours = psutil.Process().children(recursive=True)
            next(p for p in ours if "RayTrainWorker" in " ".join(p.cmdline())).kill()
            # Not through `states`, whose own tidying would hide the entrypoint's, which pods need.
            while not process.state_here(ref).ended:
                psutil.wait_procs(ours, timeout=0.5)
            assert not swap_files(tmp_path)
            assert "peak memory of a rank" in Path(ref.folder, "train.log").read_text()
    assert process.state_here(ref).status == ending
    assert list(tmp_path.glob("runs/swaps/*")) == [Path(ref.folder)]
    assert len(json.loads(memory.read_text())["ranks"]) == 2

"""A sample of architectures on two ranks. tests/training_slow has them all, on one."""

import json
import re

import pytest
import torch
from architectures import (
    assert_trained_and_whole,
    fast_paths_of,
    plan_runs,
    without_lora,
    write_base,
)
from safetensors.torch import load_file, save_file

from zerolab.training.contract.spec import Contract

# Experts that are fused on loading, shared keys and values, linear attention, and a tower.
SAMPLE = ("mixtral", "gemma4", "qwen3_5", "mistral3")
REVISION = "0123abc"


@pytest.fixture(scope="module")
def trained(tmp_path_factory, two_ranks):
    work, shapes, folders = tmp_path_factory.mktemp("architectures"), {}, []
    for name in *SAMPLE, "extra", "lacking":
        (work / name).mkdir()
        assert write_base(work / name, name if name in SAMPLE else "llama") == ""
        shapes[name], own = plan_runs(work / name, workers=2)
        # A class that is first imported under ZeRO-3 cannot be used again in that process.
        folders += reversed(own)
    changed(work / "extra", lambda tensors: tensors.update({"mtp.fc.weight": torch.rand(3, 5)}))
    changed(work / "lacking", lambda tensors: tensors.pop("lm_head.weight"))
    contract = Contract.read(work / "extra/lora")
    model = contract.run.model.model_copy(update={"revision": REVISION})
    contract.with_run(model=model).write(work / "extra/lora")
    two_ranks(work, folders)
    return work, shapes, re.split("case qlora\n", (work / "rank0.log").read_text())[1:]


def changed(work, change):
    change(tensors := load_file(file := work / "base/model.safetensors"))
    save_file(tensors, file, {"format": "pt"})


@pytest.mark.parametrize("family", SAMPLE)
def test_it_trains_as_plain_transformers_does_and_exports_whole(trained, family):
    work, shapes, logs = trained
    assert_trained_and_whole(work / family)
    used = set(re.findall("fast paths: (.*)", without_lora(logs[SAMPLE.index(family)])))
    assert "fused LoRA" in logs[SAMPLE.index(family)]
    assert used == {fast_paths_of(shapes[family])}


def test_a_tensor_that_transformers_does_not_load_is_carried_over(trained):
    work = trained[0] / "extra"
    base = load_file(work / "base/model.safetensors")["mtp.fc.weight"]
    for run in "full", "lora":
        assert torch.equal(load_file(work / run / "model/model.safetensors")["mtp.fc.weight"], base)


def test_an_adapter_names_its_base_and_the_commit(trained):
    config = json.loads((trained[0] / "extra/lora/adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("./base", REVISION)


def test_a_base_that_lacks_a_tensor_is_not_trained_with_a_random_one(trained):
    assert len(re.findall("refused: .* lacks 1 .* such as lm_head.weight", trained[2][-1])) == 3

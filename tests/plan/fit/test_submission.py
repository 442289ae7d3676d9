"""What only the lab can tell is checked when a run is submitted."""

import json
from types import SimpleNamespace

import pytest
from labs import example, plan_of
from memory_data import LLAMA_7B, LLAMA_70B

from zerolab.errors import ZerolabError
from zerolab.jobs.backends.cluster.cards import find_card
from zerolab.lab.cards import CARDS
from zerolab.lab.problems import InvalidLabError
from zerolab.lab.units import GIB
from zerolab.models.model import Model
from zerolab.plan.submission import plan_at_submission

RUN = "optimization-run"


def cluster(*labels):
    nodes = [
        {
            "metadata": {"name": f"n{number}", "labels": own},
            "status": {"allocatable": {"nvidia.com/gpu": "0" if own is None else "2"}},
        }
        for number, own in enumerate(labels)
    ]
    return SimpleNamespace(items=lambda _: nodes)


def discovered(product, mib, major, minor):
    keys = ("product", "memory", "compute.major", "compute.minor")
    return {
        f"nvidia.com/gpu.{k}": str(v)
        for k, v in zip(keys, (product, mib, major, minor), strict=True)
    }


def test_a_model_on_shared_passes_the_preview_and_is_fitted_at_submission(tmp_path):
    plan = plan_of(tmp_path, example(model="/shared/models/mine", lora=True))
    run = plan.runs[RUN]
    assert (run.memory_checked, run.checked_at_submission) == (False, True)
    assert "memory is checked at submission" in str(plan.findings.notes)
    fitted, _ = plan_at_submission(run, "lab", Model("folder", None, LLAMA_7B), None)
    assert (fitted.memory_checked, fitted.contract.run.name) == (True, RUN)
    assert fitted.contract.run.predicted.gpu_allocated_bytes > 13 * 10**9
    with pytest.raises(InvalidLabError, match="does not fit"):
        plan_at_submission(run, "lab", Model("folder", None, LLAMA_70B), None)
    awq = LLAMA_7B | {"quantization_config": {"quant_method": "awq"}}
    with pytest.raises(InvalidLabError, match="mine cannot be trained"):
        plan_at_submission(run, "lab", Model("folder", None, awq), None)


def test_cards_that_the_lab_does_not_name_decide_at_submission(tmp_path):
    (tmp_path / "m.json").write_text(json.dumps(LLAMA_7B))
    lab = {"kubeconfig": "k", "quota": {"cpu": 8, "memory": "64Gi", "gpus": 2}}
    lab["runs"] = {RUN: {"model": "m.json", "data": "d.txt", "lora": True, "zero": {"stage": 2}}}
    run = plan_of(tmp_path, lab).runs[RUN]
    assert (run.precision, run.checked_at_submission) == ("bf16", True)
    fitted, _ = plan_at_submission(run, "lab", run.request.model, CARDS["titan-rtx"])
    assert (fitted.precision, fitted.memory_checked) == ("fp16", True)
    with pytest.raises(InvalidLabError, match="on each rtx-3060"):
        plan_at_submission(run, "lab", run.request.model, CARDS["rtx-3060"])
    lab["runs"][RUN]["check_memory"] = False
    assert not plan_of(tmp_path, lab).runs[RUN].checked_at_submission


def test_the_weakest_card_of_the_nodes_labels_counts():
    new = discovered("NVIDIA-Z9", 12288, 12, 0)
    card = find_card(cluster(None, new, {"cloud.google.com/gke-accelerator": "nvidia-tesla-t4"}))
    assert (card.name, card.capability, card.memory_bytes) == ("NVIDIA-Z9", 75, 11.75 * GIB)


def test_a_node_that_does_not_tell_its_cards_is_no_pass():
    with pytest.raises(ZerolabError, match=r"labels of n1 do not say(.|\n)*check_memory: false"):
        find_card(cluster(discovered("Tesla-T4", 15360, 7, 5), {}))

"""ZeRO++'s second partition, on two groups of two ranks."""

import json

import pytest
from reference import losses_in, output_difference, train_plainly
from resumed import Submissions

_STAGE_3 = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}


def test_it_trains_and_resumes_as_stage_3_does_without_it(tmp_path):
    runs = Submissions(tmp_path)
    for name, size in ("hpz", 2), ("plain", 1):
        config = {"zero_optimization": _STAGE_3 | {"zero_hpz_partition_size": size}}
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
        keys = {"workers": 4, "micro_batch": 1, "deepspeed_config": f"{name}.json"}
        runs.add(f"{name}-lora", lora={"rank": 2}, gradient_checkpointing=True, **keys)
    keys["deepspeed_config"] = "hpz.json"
    runs.train(4)
    # DeepSpeed makes the groups only once in a process.
    for names in ("full-killed",), ("full", "full-killed"):
        runs.add(*names, **keys)
        runs.train(4)

    def losses(name):
        return losses_in(tmp_path / name / "metrics.jsonl")

    plain, model = train_plainly(tmp_path / "llama", tmp_path / "rows.jsonl")
    assert losses("full") == pytest.approx(plain, abs=1e-4)
    assert output_difference(tmp_path / "full/model", model) < 1e-4
    assert losses("hpz-lora") == pytest.approx(losses("plain-lora"), abs=1e-4)

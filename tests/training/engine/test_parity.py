"""ZeRO on two ranks against plain PyTorch, in fp32, on rows of unequal length.

41 rows in batches of 8 also leave the second rank nothing to do in the last step.
"""

import functools
import json
import re

import pytest
from labs import plan_of, write_rows, write_tiny_model
from reference import (
    SETTINGS,
    evaluate_plainly,
    lines_in,
    losses_in,
    output_difference,
    train_plainly,
)
from transformers import AutoModelForCausalLM

from zerolab.plan.published import PRESETS_MAP, config_maps
from zerolab.training.contract.records import Submission

# The last of the 17 held-out rows is a batch of its own, which leaves one rank nothing.
ANSWERS = {"data": "answers.jsonl", "eval_data": "held.jsonl", "eval_steps": 4}
MATCHING = {
    "stage0": {"zero": {"stage": 0}},
    "stage1": {"zero": {"stage": 1}},
    "stage2": {"zero": {"stage": 2}},
    "stage3": {"zero": {"stage": 3}},
    "stage1-offload": {"zero": {"stage": 1, "offload": "optimizer"}},
    "stage2-offload": {"zero": {"stage": 2, "offload": "optimizer"}},
    "stage3-offload": {"zero": {"stage": 3, "offload": "optimizer"}},
    "stage3-offload-all": {"zero": {"stage": 3, "offload": "all"}},
    "micro1": {"micro_batch": 1},
    "micro4": {"micro_batch": 4},
    "tied-stage2": {"model": "./gpt2"},
    "tied-stage3": {"model": "./gpt2", "zero": {"stage": 3}},
    "padded": {"packing": False, "zero": {"stage": 3}, **ANSWERS},
    "restarted2": {"checkpoint_steps": 1, **ANSWERS},
    "restarted3": {"checkpoint_steps": 1, "zero": {"stage": 3}, "micro_batch": 1, **ANSWERS},
}
OTHERS = {
    "bf16": {"precision": "bf16", "zero": {"stage": 3}},
    "trial": {"steps": 2, **ANSWERS},
    "scratch": {"model": "llama/config.json", "zero": {"stage": 3}, "epochs": 3},
}


def write_answers(file, count, first="w50"):
    """Each row's first half is a prompt."""
    rows = [line["text"].split() for line in lines_in(write_rows(file, count))]
    halves = [([first, *row[: len(row) // 2]], row[len(row) // 2 :]) for row in rows]
    records = ({"prompt": " ".join([*a, ""]), "completion": " ".join(b)} for a, b in halves)
    file.write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture(scope="module")
def work(tmp_path_factory, two_ranks):
    work = tmp_path_factory.mktemp("parity")
    data = write_rows(work / "rows.jsonl")
    write_answers(work / ANSWERS["data"], 41)
    write_answers(work / ANSWERS["eval_data"], 17, "w51")
    for family in "llama", "gpt2":
        write_tiny_model(work / family, family)
    base = {"model": "./llama", "data": data.name, "workers": 2, "micro_batch": 2, **SETTINGS}
    runs = {name: base | run for name, run in (MATCHING | OTHERS).items()}
    folders = []
    for name, run in plan_of(work, {"kubeconfig": "k", "runs": runs}).runs.items():
        spec = run.contract.run
        submission = Submission(
            id=name,
            folder=str(work / name),
            data_path=str(work / spec.data),
            eval_data_path=spec.eval_data and str(work / spec.eval_data),
            model_path=str(work / spec.model.name),
            cache_folder=str(work / "cache"),
            trial=name == "trial",
        )
        if name.startswith("restarted"):
            run.contract.with_run(submission=submission, steps=3).write(work / f"{name}-first")
            folders.append(work / f"{name}-first")
        run.contract.with_run(submission=submission).write(work / name)
        folders.append(work / name)
    two_ranks(work, folders)
    return work


@pytest.fixture(scope="module")
def plain(work):
    """The losses, the model and the gradients' norms."""

    @functools.cache
    def train(model="./llama", data="rows.jsonl"):
        norms = []
        return *train_plainly(work / model, work / data, norms), norms

    return train


def reported(work, rank, case, pattern):
    log = (work / f"rank{rank}.log").read_text()
    return int(re.search(rf"case {case}\n.*?{pattern}", log, re.DOTALL)[1])


@pytest.mark.parametrize("case", MATCHING)
def test_losses_and_the_export_match_plain_pytorch(work, plain, case):
    losses, model, norms = plain(
        **{k: v for k, v in MATCHING[case].items() if k in ("model", "data")}
    )
    lines = lines_in(work / case / "metrics.jsonl")
    assert len(losses) == 6
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=1e-4)
    assert all(sum(line["rank_tokens"]) == line["tokens"] for line in lines)
    assert all(min(line["rank_seconds"]) > 0 and line["learning_rate"] == 0.003 for line in lines)
    assert losses_in(work / case / "metrics.jsonl") == pytest.approx(losses, abs=1e-4)
    assert output_difference(work / case / "model", model) < 1e-4


@pytest.mark.parametrize("rank", [0, 1])
def test_under_stage_3_each_rank_holds_half_of_the_weights(work, plain, rank):
    whole = plain()[1].num_parameters()
    assert reported(work, rank, "stage2", r"holds (\d+)") == whole
    assert reported(work, rank, "stage3", r"holds (\d+)") == whole // 2


@pytest.mark.parametrize("case", ["restarted2", "restarted3"])
def test_a_restart_goes_on_from_the_last_checkpoint_and_two_are_kept(work, case):
    assert reported(work, 1, case, r"starts at step (\d+)") == 4
    assert sorted(path.name for path in (work / case).glob("checkpoints/step-*")) == [
        "step-5",
        "step-6",
    ]


@pytest.mark.parametrize(
    ("case", "steps"),
    [("padded", [0, 4, 6]), ("restarted2", [0, 3, 4, 6]), ("restarted3", [0, 3, 4, 6])],
)
def test_the_held_out_loss_matches_though_a_rank_has_no_rows(work, plain, case, steps):
    models = AutoModelForCausalLM.from_pretrained(work / "llama"), plain(data=ANSWERS["data"])[1]
    ends = [evaluate_plainly(model, work / "llama", work / "held.jsonl") for model in models]
    lines = lines_in(work / case / "evaluation.jsonl")
    assert [line["step"] for line in lines] == steps
    assert [lines[0]["loss"], lines[-1]["loss"]] == pytest.approx(ends, abs=1e-4)


def test_packed_rows_take_fewer_passes_and_as_many_on_each_rank(work):
    passes = [reported(work, rank, "micro1", r"(\d+) passes through") for rank in (0, 1)]
    layers, padded = 2, 5 * 4 + 1
    assert passes[0] == passes[1] < layers * padded
    log = (work / "rank0.log").read_text()
    assert set(re.findall("fast paths: (.*)", log)) == {"packing, sliced loss", "sliced loss"}
    assert log.count("fast paths: sliced loss") == 1


def test_without_a_compiler_offload_says_so_and_takes_pytorchs_adam(work):
    log = (work / "rank0.log").read_text()
    assert len(re.findall("note: PyTorch's Adam steps .* could not be built: .*'false'", log)) == 4


def test_a_trial_only_trains(work):
    assert len(losses_in(work / "trial/metrics.jsonl")) == 2
    left = {path.name for path in (work / "trial").iterdir()}
    assert not left & {"model", "checkpoints", "evaluation.jsonl"}


def test_bf16_stays_close(work, plain):
    assert losses_in(work / "bf16/metrics.jsonl") == pytest.approx(plain()[0], abs=0.05)


def test_a_config_alone_trains_from_random_weights(work):
    losses = losses_in(work / "scratch/metrics.jsonl")
    assert losses[-2] < losses[0] - 0.5


def test_deepspeed_reads_each_preset_as_its_name_says(tmp_path):
    from deepspeed.runtime.config import DeepSpeedConfig

    presets = config_maps(plan_of(tmp_path, {"sandbox": {}}))[PRESETS_MAP]
    assert len(presets) == 7
    for name, text in presets.items():
        zero = DeepSpeedConfig(json.loads(text)).zero_config
        assert f"stage{int(zero.stage)}" in name
        assert bool(zero.offload_optimizer) == ("offload" in name)
        assert bool(zero.offload_param) == ("offload_all" in name)

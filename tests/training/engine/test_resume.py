"""A run on two ranks is killed after a checkpoint of step 2, and one rank does steps 3 to 6."""

import json
import shutil

import pytest
from reference import losses_in, output_difference, train_plainly
from resumed import Submissions

from zerolab.training.contract import checkpoint_files, resume_rules
from zerolab.training.errors import RunError
from zerolab.training.launch import takeover

TIED, DECAY = {"model": "./gpt2"}, {"warmup_steps": 2, "decay": "cosine"}
ADAPTERS = {"lora": {"rank": 2}}
# The stage before and after, and what else is set.
CASES = {
    "stage0": (0, 0, {}),
    "stage1": (1, 1, {}),
    "stage2": (2, 2, TIED),
    "stage3": (3, 3, TIED),
    "from2to3": (2, 3, {}),
    "from3to1": (3, 1, {}),
}
LIKE_UNBROKEN = {"adapters": (3, 2, ADAPTERS), "decay": (2, 3, DECAY)}
LIKE_UNBROKEN["token_rows"] = (3, 2, ADAPTERS | TIED | {"special_tokens": ["w17", "<new>"]})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    runs = Submissions(tmp_path_factory.mktemp("resume"))
    for name, (before, after, keys) in (CASES | LIKE_UNBROKEN).items():
        runs.add(f"{name}-killed", workers=2, zero={"stage": before}, **keys)
        runs.add(name, f"{name}-killed", workers=1, zero={"stage": after}, **keys)
        if name in LIKE_UNBROKEN:
            runs.add(f"{name}-unbroken", workers=2, zero={"stage": before}, **keys)
    runs.add("slower", "stage1-killed", workers=2, zero={"stage": 1}, learning_rate=1e-9)
    timed = {"checkpoint_steps": 99, "checkpoint_minutes": 1e-9, "keep_checkpoints": 3}
    runs.add("timed", workers=2, **timed)
    runs.train(2)
    runs.log = runs.train(1)
    return runs


def losses(runs, name):
    return losses_in(runs.work / name / "metrics.jsonl")


@pytest.mark.parametrize("case", CASES)
def test_other_workers_and_stages_go_on_like_plain_pytorch(runs, case):
    plain, model = train_plainly(
        runs.work / CASES[case][2].get("model", "llama"), runs.work / "rows.jsonl"
    )
    assert "starts at step 3" in runs.log.split(f"case {case}\n")[1].partition("case ")[0]
    assert losses(runs, case) == pytest.approx(plain, abs=1e-4)
    assert output_difference(runs.work / case / "model", model) < 1e-4


@pytest.mark.parametrize("case", LIKE_UNBROKEN)
def test_adapters_and_the_schedule_go_on_like_an_unbroken_run(runs, case):
    assert losses(runs, case) == pytest.approx(losses(runs, f"{case}-unbroken"), abs=1e-4)


def test_a_new_learning_rate_is_used(runs):
    lines = (runs.work / "slower/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["learning_rate"] for line in lines] == [0.003] * 2 + [1e-9] * 4


def test_checkpoints_by_minutes_and_how_many_are_kept(runs):
    kept = checkpoint_files.complete(runs.work / "timed/checkpoints")
    assert [checkpoint.name for checkpoint in kept] == ["step-4", "step-5", "step-6"]
    assert not list(runs.work.glob("timed/checkpoints/.partial-*"))


def test_a_checkpoint_that_lost_a_shard_is_passed_over(runs, tmp_path):
    folder = shutil.copytree(runs.work / "timed/checkpoints", tmp_path / "checkpoints")
    next(folder.glob("step-6/*rank_1*optim_states.pt")).unlink()
    next(folder.glob("step-5/*rank_0*optim_states.pt")).write_bytes(b"cut")
    assert checkpoint_files.newest(checkpoint_files.complete(folder)).name == "step-4"


def take_over(runs, name, digest=None, **keys):
    contract = runs.add(name, "stage1-killed", **{"workers": 2, "zero": {"stage": 1}, **keys})
    recorded = json.loads((runs.work / "stage1-killed/inputs.json").read_text())["data"]
    takeover.take_over(contract, runs.work / contract.run.model.name, digest or recorded)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"global_batch": 4}, "global_batch was 8 and is now 4"),
        ({"seed": 4, "sequence_length": 8}, "sequence_length was 16 and is now 8; seed was 3"),
        ({"zero": {"stage": 0}}, "zero.stage was 1 and is now 0"),
        (ADAPTERS, "lora.rank was not set and is now 2"),
        (TIED, "model: ./gpt2 is not what stage1-killed was trained with"),
        ({"digest": "other"}, "data: rows.jsonl is not what stage1-killed was trained with"),
    ],
)
def test_what_would_not_be_the_same_run_is_refused(runs, keys, said):
    with pytest.raises(RunError, match=said):
        take_over(runs, "refused", **keys)
    assert not (runs.work / "refused/metrics.jsonl").exists()


def test_other_weights_under_the_same_name_are_refused_and_a_moved_model_is_not(runs):
    weights = shutil.copytree(runs.work / "llama", runs.work / "moved") / "model.safetensors"
    take_over(runs, "same", model="./moved")
    assert len(losses(runs, "same")) == 2
    weights.write_bytes(weights.read_bytes()[:-4] + b"1234")
    with pytest.raises(RunError, match="is not what"):
        take_over(runs, "changed", model="./moved")


def test_another_revision_and_nvme_on_other_workers_are_refused(runs):
    old = runs.add("old", workers=2, zero={"stage": 3})
    moved = old.with_run(model=old.run.model.model_copy(update={"revision": "abc"}))
    assert resume_rules.refusals(old, moved) == ["revision was not set and is now abc"]
    old.ds_config["zero_optimization"]["offload_optimizer"] = {"device": "nvme"}
    assert resume_rules.refusals(old, old) == []
    assert resume_rules.refusals(old, old.with_run(workers=1)) == ["workers was 2 and is now 1"]

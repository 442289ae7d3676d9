"""keep_best, early_stopping and 8-bit AdamW, on two ranks.

The held-out rows count down where the others count up, so their loss soon rises.
"""

import json

import pytest
from reference import evaluate_plainly, lines_in, losses_in, train_plainly
from resumed import Submissions
from transformers import AutoModelForCausalLM

from zerolab.training.contract import checkpoint_files, resume_rules

HELD = {"eval_data": "held.jsonl", "workers": 2, "learning_rate": 0.01, "steps": 20}
BEST = HELD | {"keep_best": True, "keep_checkpoints": 1}
EIGHT = {"optimizer": "adamw_8bit", "workers": 2}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    runs = Submissions(tmp_path_factory.mktemp("selection"))
    texts = (line["text"].split()[::-1] for line in lines_in(runs.work / "rows.jsonl"))
    held = [json.dumps({"text": " ".join(words)}) for words in texts if len(words) > 3]
    (runs.work / "held.jsonl").write_text("\n".join(held))
    for stage in 0, 2, 3:
        runs.add(f"best{stage}", zero={"stage": stage}, **BEST)
    runs.add("best-lora", lora=True, zero={"stage": 3}, **BEST)
    runs.add("shorter", **BEST | {"steps": 14, "eval_steps": 2})
    runs.add("longer", "shorter", zero={"stage": 3}, **BEST)
    runs.add("early", early_stopping=2, checkpoint_steps=99, **HELD)
    for stage in range(4):
        runs.add(f"eight{stage}", zero={"stage": stage}, **EIGHT)
        runs.add(f"eight{stage}-killed", zero={"stage": stage}, **EIGHT)
        runs.add(f"eight{stage}-resumed", f"eight{stage}-killed", zero={"stage": stage}, **EIGHT)
    runs.train(2)
    return runs


def kept(runs, name):
    return list(
        map(checkpoint_files.step_of, checkpoint_files.complete(runs.work / name / "checkpoints"))
    )


@pytest.mark.parametrize("name", ["best0", "best2", "best3", "best-lora", "longer", "early"])
def test_the_export_is_of_the_step_with_the_lowest_held_out_loss(runs, name):
    held_out = checkpoint_files.evaluations_in(runs.work / name)
    best, last = min(held_out.keys() - {0}, key=held_out.get), max(held_out)
    assert held_out[best] < held_out[last] - 1e-3
    assert kept(runs, name) == [best, last]
    exported = AutoModelForCausalLM.from_pretrained(runs.work / name / "model")
    found = evaluate_plainly(exported, runs.work / "llama", runs.work / "held.jsonl")
    assert found == pytest.approx(held_out[best], abs=1e-4)


def test_a_short_run_gets_ten_evaluations(runs):
    assert list(checkpoint_files.evaluations_in(runs.work / "best2")) == list(range(0, 21, 2))


def test_early_stopping_ends_after_so_many_evaluations_without_a_lower_loss(runs):
    best, last = kept(runs, "early")
    assert len(losses_in(runs.work / "early/metrics.jsonl")) == last == best + 2 * 2 < 20


@pytest.mark.parametrize("stage", range(4))
def test_8_bit_adamw_stays_close_and_resumes_exactly(runs, stage):
    losses = losses_in(runs.work / f"eight{stage}/metrics.jsonl")
    plain, _ = train_plainly(runs.work / "llama", runs.work / "rows.jsonl")
    assert losses == pytest.approx(plain, abs=0.01) and losses != pytest.approx(plain, abs=1e-6)
    resumed = losses_in(runs.work / f"eight{stage}-resumed/metrics.jsonl")
    assert resumed == pytest.approx(losses, abs=1e-6)


def test_8_bit_averages_are_a_quarter_and_resume_only_as_they_were_split(runs):
    def saved_bytes(name):
        last = checkpoint_files.complete(runs.work / name / "checkpoints")[-1]
        return sum(file.stat().st_size for file in last.glob("*optim_states.pt"))

    assert saved_bytes("eight2") / saved_bytes("best2") == pytest.approx(6 / 12, abs=0.05)
    old = runs.add("old", zero={"stage": 2}, **EIGHT)
    assert resume_rules.refusals(old, old.with_run(workers=1)) == ["workers was 2 and is now 1"]

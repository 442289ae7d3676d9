"""DPO, KTO and ORPO on two ranks against TRL in one process, with each step as one batch."""

import functools
import json
import random
from typing import get_args

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from labs import WORDS
from reference import SETTINGS, lines_in, losses_in, output_difference
from resumed import Submissions
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from zerolab.training.contract.settings import MethodName
from zerolab.training.methods import METHODS

ROWS, BATCH, BETA = 40, SETTINGS["global_batch"], 0.5
KEYS = {"beta": BETA, "sequence_length": 32, "workers": 2}
TRAINERS = {
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "kto": (trl.KTOTrainer, trl.KTOConfig),
    "orpo": (ORPOTrainer, ORPOConfig),
}
SPLITS = {
    "stage1": {"zero": {"stage": 1}, "micro_batch": 4},
    "stage2-padded": {"zero": {"stage": 2}, "micro_batch": 2, "packing": False},
    "stage3": {"zero": {"stage": 3}, "micro_batch": 1, "gradient_checkpointing": True},
    "lora": {"zero": {"stage": 3}, "lora": {"rank": 4}},
}
# A template whose turns end in a word that is not learned in supervised training.
TEMPLATE = (
    "{% for m in messages %}{{ 'w58' if m.role == 'user' else 'w59' }} {{ m.content }} <end> "
    "{% endfor %}{% if add_generation_prompt %}w59 {% endif %}"
)


def records(method, count=ROWS, seed=0):
    chance = random.Random(seed)

    def words(most):
        return " ".join(chance.choices(WORDS[:50], k=chance.randint(1, most)))

    # ORPO's trainer starts every prompt with the start token, which here is also the end's.
    start = "<end> " * (method == "orpo")
    for _ in range(count):
        prompt, answers = f"{start}{words(8)} ", [f"{words(9)} " for _ in range(2)]
        if method == "kto":
            yield {"prompt": prompt, "completion": answers[0], "label": chance.random() < 0.6}
        else:
            yield {"prompt": prompt, "chosen": answers[0], "rejected": f"w55 {answers[1]}"}


def as_conversation(record):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {key: [{"role": role, "content": record[key].strip()}] for key, role in roles.items()}


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    runs = Submissions(tmp_path_factory.mktemp("preferences"))
    for method in TRAINERS:
        write(runs.work / f"{method}.jsonl", records(method))
        write(runs.work / f"{method}-held.jsonl", records(method, BATCH - 1, seed=1))
        keys = {"method": method, "data": f"{method}.jsonl", **KEYS}
        keys |= {"undesirable_weight": 1.5} if method == "kto" else {}
        for split, own in SPLITS.items():
            runs.add(f"{method}-{split}", **keys | own)
        keys |= {"eval_data": f"{method}-held.jsonl", "zero": {"stage": 3}}
        # It has scored only its own steps, so the run that resumes it must score the others.
        runs.add(f"{method}-killed", steps=4, **keys)
        runs.add(f"{method}-resumed", f"{method}-killed", **keys | {"zero": {"stage": 2}})
    tokenizer = transformers.AutoTokenizer.from_pretrained(runs.work / "gpt2")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(runs.work / "gpt2")
    write(runs.work / "chat.jsonl", map(as_conversation, records("dpo")))
    runs.add("chat", method="dpo", model="./gpt2", data="chat.jsonl", **KEYS)
    runs.log = runs.train(2)
    return runs


def in_our_order(file):
    rows = lines_in(file)
    return [rows[at] for at in np.random.default_rng([SETTINGS["seed"], 0]).permutation(len(rows))]


@pytest.fixture(scope="module")
def by_trl(runs):
    @functools.cache
    def train(method, lora=False, base="llama", data=None):
        """Each step's log, the held-out log after the last one, and the model."""
        folder, (trainer, config) = runs.work / base, TRAINERS[method]
        model, reference = (
            transformers.AutoModelForCausalLM.from_pretrained(folder) for _ in range(2)
        )
        if lora:
            torch.manual_seed(SETTINGS["seed"])
            settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")
            model = peft.get_peft_model(model, settings)
        arguments = config(
            str(runs.work / "trl"),
            beta=BETA,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            num_train_epochs=1,
            learning_rate=SETTINGS["learning_rate"],
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            gradient_checkpointing=False,
            use_cpu=True,
            bf16=False,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **({"undesirable_weight": 1.5} if method == "kto" else {}),
        )
        optimizer = torch.optim.AdamW(
            model.parameters(), SETTINGS["learning_rate"], weight_decay=SETTINGS["weight_decay"]
        )
        files = runs.work / (data or f"{method}.jsonl"), runs.work / f"{method}-held.jsonl"
        trained, held_out = (datasets.Dataset.from_list(in_our_order(file)) for file in files)
        with pytest.MonkeyPatch.context() as patch:  # KTO's trainer shuffles the rows by itself
            patch.setattr(datasets.Dataset, "shuffle", lambda rows, seed: rows)
            made = trainer(
                model=model,
                args=arguments,
                train_dataset=trained,
                eval_dataset=held_out,
                processing_class=transformers.AutoTokenizer.from_pretrained(
                    folder, pad_token="<unk>"
                ),
                optimizers=(optimizer, None),
                **({} if method == "orpo" or lora else {"ref_model": reference}),
            )
        made.train()
        steps = [line for line in made.state.log_history if "loss" in line]
        return steps, made.evaluate(), model.merge_and_unload() if lora else model

    return train


def test_every_name_has_a_method():
    assert set(METHODS) == set(get_args(MethodName))


@pytest.mark.parametrize("split", [*SPLITS, "resumed"])
@pytest.mark.parametrize("method", TRAINERS)
def test_five_steps_and_the_export_match(runs, by_trl, method, split):
    steps, _, model = by_trl(method, split == "lora")
    lines = lines_in(runs.work / f"{method}-{split}/metrics.jsonl")
    assert len(steps) == 5
    for ours, theirs in ("loss", "loss"), ("grad_norm", "grad_norm"):
        expected = [step[theirs] for step in steps]
        assert [line[ours] for line in lines] == pytest.approx(expected, abs=1e-4, rel=1e-4)
    names = {"margin": "rewards/margins", "chosen_reward": "rewards/chosen"}
    names |= {"kl": "kl"} if method == "kto" else {"accuracy": "rewards/accuracies"}
    for ours, theirs in names.items():  # at step 1 every reward is 0, but for rounding
        expected = [step[theirs] for step in steps[1:]]
        assert [line["metrics"][ours] for line in lines[1:]] == pytest.approx(expected, abs=1e-4)
    saved = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict())
    assert output_difference(runs.work / f"{method}-{split}/model", saved) < 1e-3


def test_ktos_kl_is_above_zero_in_some_step(by_trl):
    assert max(step["kl"] for step in by_trl("kto")[0]) > 1e-2


@pytest.mark.parametrize("method", TRAINERS)
def test_the_held_out_loss_matches(runs, by_trl, method):
    last = lines_in(runs.work / f"{method}-resumed/evaluation.jsonl")[-1]
    theirs = by_trl(method, False)[1]
    assert (last["step"], last["loss"]) == (5, pytest.approx(theirs["eval_loss"], abs=1e-4))
    assert last["metrics"]["margin"] == pytest.approx(theirs["eval_rewards/margins"], abs=1e-4)


def test_conversations_match(runs, by_trl):
    expected = [step["loss"] for step in by_trl("dpo", base="gpt2", data="chat.jsonl")[0]]
    assert losses_in(runs.work / "chat/metrics.jsonl") == pytest.approx(expected, abs=1e-4)


def test_the_reference_scores_each_example_once(runs):
    said = {
        name: runs.log.split(f"case dpo-{name}\n")[1].partition("case ")[0]
        for name in ("killed", "resumed")
    }
    assert "scored 32 training examples" in said["killed"] and "7 held-out" in said["killed"]
    assert "scored 8 training examples" in said["resumed"] and "7 held-out" not in said["resumed"]
    assert not (runs.work / "orpo-stage1/reference").exists()

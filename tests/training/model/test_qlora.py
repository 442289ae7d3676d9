"""QLoRA, DoRA, rsLoRA and an earlier adapter, on two ranks against plain PEFT, in fp32."""

import functools
import json
import re

import peft
import pytest
import torch
from reference import SETTINGS, losses_in, output_difference, train_plainly
from resumed import Submissions
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from zerolab.training.patches.offline_imports import import_bitsandbytes

RANK = {"rank": 4}
QLORA = {"lora": RANK, "quantization": "nf4"}
DORA = {"lora": RANK | {"dora": True}}
RECOMPUTED = {"gradient_checkpointing": True}


def at(stage, offload="none"):
    return {"zero": {"stage": stage, "offload": offload}}


CASES = {
    **{f"stage{stage}": QLORA | at(stage) for stage in range(4)},
    "offloaded": QLORA | at(3, "all") | RECOMPUTED,
    "conv1d": QLORA | at(3) | {"model": "./gpt2"},
    "published": {"lora": RANK, "model": "./llama-4bit"} | at(3),
    "published-conv1d": {"lora": RANK, "model": "./gpt2-4bit"} | at(2),
    "qdora": QLORA | DORA | at(3) | RECOMPUTED,
    "dora": DORA | at(3) | {"model": "./gpt2"},
    "dora2": DORA | at(2),
    "rslora": {"lora": RANK | {"rslora": True}} | at(1),
}


def in_4_bits(folder, **settings):
    import_bitsandbytes()
    usual = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    quantization = BitsAndBytesConfig(load_in_4bit=True, **usual | settings)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization)


def with_tokenizer(model, source, folder):
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)


def with_adapters(model, **settings):
    torch.manual_seed(SETTINGS["seed"])
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", **settings)
    return peft.get_peft_model(model, config)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    runs = Submissions(work := tmp_path_factory.mktemp("qlora"))
    spared = {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]}
    other = {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}
    for family, settings in ("llama", spared), ("gpt2", other):
        with_tokenizer(in_4_bits(work / family, **settings), work / family, work / f"{family}-4bit")
    in_8_bits = AutoModelForCausalLM.from_pretrained(
        work / "llama", quantization_config=BitsAndBytesConfig(load_in_8bit=True)
    )
    with_tokenizer(in_8_bits, work / "llama", work / "llama-8bit")
    earlier = with_adapters(AutoModelForCausalLM.from_pretrained(work / "llama"), use_rslora=True)
    train_plainly(work / "llama", work / "rows.jsonl", model=earlier)[1].save_pretrained(
        work / "old"
    )
    for name, keys in CASES.items():
        runs.add(name, workers=2, **keys)
    runs.add("first-killed", workers=2, **QLORA | at(3))
    runs.add("resumed", "first-killed", workers=2, **QLORA | at(2))
    runs.add("continued", workers=2, lora={"adapter": "old"}, **at(3))
    runs.add("8bit", workers=2, model="./llama-8bit", lora=RANK, **at(3))
    runs.add("bf16", workers=2, precision="bf16", **QLORA | at(3))
    runs.add("random", workers=2, model="llama/config.json", **QLORA | at(3))
    runs.add("tokens", workers=2, special_tokens=["w17", "<new>"], **QLORA | at(3))
    runs.log = runs.train(2)
    return runs


@pytest.fixture(scope="module")
def plain(runs):
    @functools.cache
    def train(case):
        keys = CASES[case]
        folder, lora = runs.work / keys.get("model", "llama"), keys["lora"]
        load = in_4_bits if "quantization" in keys else AutoModelForCausalLM.from_pretrained
        kinds = {f"use_{key}": key in lora for key in ("dora", "rslora")}
        return train_plainly(
            folder, runs.work / "rows.jsonl", model=with_adapters(load(folder), **kinds)
        )

    return train


def losses(runs, name):
    return losses_in(runs.work / name / "metrics.jsonl")


@pytest.mark.parametrize("case", CASES)
def test_losses_and_the_adapter_match_plain_peft(runs, plain, case):
    expected, model = plain(case)
    assert losses(runs, case) == pytest.approx(expected, abs=1e-4)
    saved = load_file(runs.work / case / "adapter/adapter_model.safetensors")
    torch.testing.assert_close(saved, peft.get_peft_model_state_dict(model), atol=1e-3, rtol=0)


def test_four_bits_change_the_losses_by_more_than_that(runs):
    assert losses(runs, "stage2") != pytest.approx(losses(runs, "dora2"), abs=2e-4)


@pytest.mark.parametrize("case", ["stage0", "stage3", "conv1d", "qdora", "dora", "rslora"])
def test_the_export_is_the_adapter_merged_into_the_unquantised_base(runs, case):
    base = AutoModelForCausalLM.from_pretrained(runs.work / CASES[case].get("model", "llama"))
    adapted = peft.PeftModel.from_pretrained(base, runs.work / case / "adapter")
    assert output_difference(runs.work / case / "model", adapted) < 1e-5


@pytest.mark.parametrize("case", ["published", "published-conv1d"])
def test_a_published_model_is_exported_wide(runs, plain, case):
    assert "quantization_config" not in (runs.work / case / "model/config.json").read_text()
    assert output_difference(runs.work / case / "model", plain(case)[1]) < 1e-2


def test_stage_3_shards_the_4_bit_weights(runs):
    held = {
        case: int(re.search(rf"case {case}\n.*?holds (\d+)", runs.log, re.DOTALL)[1])
        for case in ("stage2", "stage3", "rslora")
    }
    linear = 2 * (4 * 32 * 32 + 3 * 32 * 64)
    assert held["rslora"] - held["stage2"] == linear - linear // 8
    assert held["stage3"] == held["stage2"] // 2


def test_it_resumes_at_another_stage(runs, plain):
    assert losses(runs, "resumed") == pytest.approx(plain("stage2")[0], abs=1e-4)


def test_an_earlier_adapter_goes_on_with_its_own_settings(runs):
    base = AutoModelForCausalLM.from_pretrained(runs.work / "llama")
    model = peft.PeftModel.from_pretrained(base, runs.work / "old", is_trainable=True)
    expected, _ = train_plainly(runs.work / "llama", runs.work / "rows.jsonl", model=model)
    assert losses(runs, "continued") == pytest.approx(expected, abs=1e-4)
    saved = json.loads((runs.work / "continued/adapter/adapter_config.json").read_text())
    assert (saved["r"], saved["lora_alpha"], saved["use_rslora"]) == (4, 8, True)


def test_bf16_and_8_bit_files_stay_close(runs, plain):
    assert losses(runs, "bf16") == pytest.approx(plain("stage2")[0], abs=0.03)
    assert losses(runs, "8bit") == pytest.approx(plain("stage2")[0], abs=0.03)


@pytest.mark.parametrize(("case", "tokens"), [("random", 64), ("tokens", 64)])
def test_random_weights_and_new_tokens_train_and_export(runs, case, tokens):
    model, report = AutoModelForCausalLM.from_pretrained(
        runs.work / case / "model", output_loading_info=True
    )
    assert not any(report.values()) and model.config.vocab_size == tokens
    assert model.model.layers[0].mlp.up_proj.weight.std().item() == pytest.approx(0.02, rel=0.3)
    assert losses(runs, case)[-2] < losses(runs, case)[0]

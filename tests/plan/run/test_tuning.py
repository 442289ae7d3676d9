"""QLoRA, methods, adapters and the defaults that follow from them."""

import json

import pytest
from labs import edited, example, plan_of, problems_of
from memory_data import DATA, needs_data
from sized_labs import llama

from zerolab.lab.units import GIB

RUN = "optimization-run"
QLORA = {"lora": {"rank": 16}, "quantization": "nf4", "sequence_length": 512}
LLAMA_70B = llama(8192, 80, 28672, 8, 128256)
QWEN_32B = llama(5120, 64, 27648, 8, 152064) | {"model_type": "qwen2"}


def on_one_node(folder, config, card, cards, memory, **run):
    (folder / "config.json").write_text(json.dumps(config))
    lab = example(model="config.json", global_batch=None, **run)
    del lab["nodes"]["gpu-2"]
    gpus = {"model": card, "pci": [f"0{number}:00" for number in range(cards)]}
    return edited(lab, {"nodes.gpu-1.gpus": gpus, "nodes.gpu-1.memory": memory})


def run_of(folder, **keys):
    return plan_of(folder, example(**keys)).runs[RUN]


@pytest.mark.parametrize(
    ("config", "card", "cards", "memory", "offloads"),
    [
        (QWEN_32B, "rtx-3090", 1, "64Gi", True),
        (LLAMA_70B, "rtx-a6000", 1, "64Gi", False),
        (LLAMA_70B, "rtx-3090", 2, "128Gi", True),
    ],
)
def test_qlora_fits_where_others_have_run_it(tmp_path, config, card, cards, memory, offloads):
    run = plan_of(tmp_path, on_one_node(tmp_path, config, card, cards, memory, **QLORA)).runs[RUN]
    print(run.choice.best, *run.choice.best.uses.values(), sep="\n")
    assert run.choice.fits and (offloads or run.zero.offload == "none")


def test_it_is_offered_as_a_way_out_and_never_taken_unasked(tmp_path):
    lab = on_one_node(tmp_path, LLAMA_70B, "rtx-a6000", 1, "64Gi", **QLORA | {"quantization": None})
    [problem] = problems_of(tmp_path, lab)
    assert problem.fix.startswith(f"set runs.{RUN}.quantization: nf4\n")
    assert run_of(tmp_path, lora=True).training.quantization is None


@needs_data
def test_a_model_published_in_4_bits_gets_qlora_and_no_full_tuning(tmp_path):
    model = str(DATA / "current-models/ours__bnb-4bit.json")
    run = run_of(tmp_path, model=model, lora=True, zero={"stage": 2})
    assert run.training.quantization == "nf4"
    assert 5 * GIB < run.choice.best.estimate.gpu_terms["weights"] < 5.3 * GIB
    [problem] = problems_of(tmp_path, example(model=model))
    assert "only QLoRA" in problem.message and "lora: true" in problem.fix
    assert "`enabled: false`" in problem.fix


def test_a_pair_takes_the_activations_of_two_rows_and_no_second_model(tmp_path):
    same = {"lora": True, "zero": {"stage": 2}, "gradient_checkpointing": False}
    pair = run_of(tmp_path, method="dpo", micro_batch=1, **same).choice.best.estimate
    rows = run_of(tmp_path, micro_batch=2, **same).choice.best.estimate
    assert pair.gpu_terms == rows.gpu_terms


def test_8_bit_adamw_saves_six_bytes_for_each_parameter_and_keeps_its_split(tmp_path):
    plain, eight = (
        run_of(tmp_path, optimizer=name, zero={"stage": 2}) for name in ("adamw", "adamw_8bit")
    )
    wide, narrow = (run.choice.best.estimate.gpu_terms["optimizer"] for run in (plain, eight))
    assert narrow / wide == pytest.approx(6.03 / 12, abs=1e-3)
    fallbacks = run_of(tmp_path, optimizer="adamw_8bit").contract.run.fallbacks
    assert len({each.ds_config["zero_optimization"]["stage"] for each in fallbacks}) == 1


@pytest.mark.parametrize(("workers", "batch"), [(1, 32), (2, 32), (3, 33), (4, 32)])
def test_the_default_batch_does_not_follow_the_cards(tmp_path, workers, batch):
    assert run_of(tmp_path, workers=workers, global_batch=None).batch.global_batch == batch


@pytest.mark.parametrize(
    ("keys", "warmup", "rate"),
    [
        ({}, 10, 2e-5),
        ({"warmup_steps": 0, "lora": True}, 0, 2e-4),
        ({"warmup_ratio": 0.15, "method": "dpo"}, 30, 1e-6),
        ({"warmup_steps": 3, "method": "kto", "lora": True}, 3, 1e-5),
    ],
)
def test_the_schedule_and_the_rate_have_defaults(tmp_path, keys, warmup, rate):
    run = run_of(tmp_path, **keys)
    assert (run.training.warmup_of(200), run.training.decay) == (warmup, "cosine")
    assert run.contract.ds_config["optimizer"]["params"]["lr"] == rate


def test_early_stopping_keeps_the_best(tmp_path):
    run = run_of(tmp_path, early_stopping=True, eval_fraction=0.1).training
    assert (run.early_stopping, run.keep_best) == (3, True)


@pytest.mark.parametrize(
    ("keys", "key", "words"),
    [
        ({"quantization": "nf4"}, "quantization", "add `lora: true`"),
        ({"quantization": "int8", "lora": True}, "quantization", "nf4"),
        ({"beta": 0.2}, "beta", "method: dpo"),
        ({"method": "dpo", "undesirable_weight": 2}, "undesirable_weight", "is for kto"),
        ({"method": "orpo", "long_rows": "split"}, "long_rows", "drop or cut"),
        ({"method": "dpo", "data": "notes.txt"}, "data", "needs preferences"),
        ({"method": "kto", "global_batch": 1, "workers": 1}, "global_batch", "at least 2"),
        ({"keep_best": True}, "keep_best", "eval_fraction"),
        ({"early_stopping": 2}, "early_stopping", "eval_fraction"),
        ({"warmup_steps": 2, "warmup_ratio": 0.1}, "warmup_ratio", "keep one"),
        ({"optimizer": "adamw_8bit", "zero": {"offload": "all"}}, "optimizer", "the offload"),
        ({"report_to": "https://me:pw@mlflow.example.org"}, "report_to.0", "password"),
        ({"report_to": "wanb"}, "report_to.0", "did you mean wandb?"),
        ({"lora": {"adapter": "nowhere"}}, "lora.adapter", "has no adapter_config.json"),
        ({"lr_scheduler": "cosine"}, "lr_scheduler", "did you mean decay?"),
        ({"num_train_epochs": 1}, "num_train_epochs", "did you mean epochs?"),
        ({"load_in_4bit": True}, "load_in_4bit", "if it is true set quantization: nf4"),
        ({"method": "grpo"}, "method", "zerolab has no grpo"),
        ({"method": "QLoRA"}, "method", "quantization: nf4"),
        ({"method": "dop"}, "method", "dpo"),
        ({"lora_r": 8}, "lora_r", "did you mean lora: {rank: ...}?"),
        ({"lora": {"r": 8}}, "lora.r", "did you mean rank?"),
        ({"tokens": ["<a>"]}, "tokens", "did you mean special_tokens?"),
        ({"output_dir": "out"}, "output_dir", "results go under runs/"),
        ({"xyzzy": 1}, "xyzzy", "run-keys.md"),
    ],
)
def test_it_is_refused_with_our_key_as_the_fix(tmp_path, keys, key, words):
    [problem] = problems_of(tmp_path, example(**keys))
    assert problem.path == f"runs.{RUN}.{key}" and words in str(problem)


def test_an_adapter_gives_its_settings_or_is_refused(tmp_path):
    def adapter(**config):
        (folder := tmp_path / "old").mkdir(exist_ok=True)
        (folder / "adapter_model.safetensors").touch()
        usual = {"peft_type": "LORA", "r": 64, "lora_alpha": 16, "use_dora": True}
        (folder / "adapter_config.json").write_text(json.dumps(usual | config))
        return {"adapter": "old"}

    assert run_of(tmp_path, lora=adapter()).training.lora.summary == "rank 64, alpha 16, DoRA"
    [problem] = problems_of(tmp_path, example(lora=adapter() | {"rank": 8}))
    assert problem.message == "is 8, and old has 64"
    [problem] = problems_of(tmp_path, example(lora=adapter(modules_to_save=["lm_head"])))
    assert "modules_to_save" in problem.message and "merge" in problem.fix

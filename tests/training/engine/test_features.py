"""LoRA, checkpointing, people's own optimizers and NVMe, on two ranks against plain PyTorch.

Every case in MATCHING is stopped after its third step and started again, so each also shows that
its checkpoint is whole.
"""

import functools
import json
import math
import re
import shutil
from dataclasses import dataclass, field
from unittest import mock

import peft
import pytest
import reference
import torch
from labs import write_rows, write_tiny_model
from reference import SETTINGS, lines_in, losses_in, output_difference
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from zerolab.training.contract.jobs import Train
from zerolab.training.contract.records import Peaks, Submission
from zerolab.training.contract.results import Memory
from zerolab.training.contract.settings import Lora
from zerolab.training.contract.spec import Contract

RATE, DECAY = SETTINGS["learning_rate"], SETTINGS["weight_decay"]
RATES = {"lr": RATE, "weight_decay": DECAY}
LORA = {"lora": Lora(rank=4, alpha=12)}
RECOMPUTED = {"gradient_checkpointing": True}
PREDICTED = Peaks(gpu_allocated_bytes=None, host_bytes=2**30)
CPU = {"device": "cpu"}
NVME = {"device": "nvme", "nvme_path": "/never/used"}
NVME_PARAM = NVME | {"buffer_size": 300_000, "buffer_count": 12, "max_in_cpu": 0}
SWAPPED = {"sub_group_size": 400_000, "offload_optimizer": NVME | {"fast_init": True}}
ADAMW = functools.partial(torch.optim.AdamW, **RATES)


@dataclass
class Case:
    stage: int
    run: dict = field(default_factory=dict)
    model: str = "llama"
    zero: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    optimizer: object = ADAMW
    """This and `rate`, the learning rate after so many steps, are for plain PyTorch."""
    rate: object = None


def block(key, kind, **params):
    return {key: {"type": kind, "params": params}}


class PlainLion(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            momentum = self.state[p].get("momentum", 0)
            p.sub_(RATE * (torch.sign(0.8 * momentum + 0.2 * p.grad) + DECAY * p))
            self.state[p]["momentum"] = 0.95 * momentum + 0.05 * p.grad


MATCHING = {
    "lora0": Case(0, LORA),
    "lora1": Case(1, {"lora": Lora(rank=4, alpha=12, target_modules=["mlp.up_proj", "v_proj"])}),
    **{f"lora{stage}-recomputed": Case(stage, LORA | RECOMPUTED) for stage in (2, 3)},
    **{f"lora{stage}-conv1d": Case(stage, LORA, "gpt2") for stage in (0, 3)},
    "lora3-offload": Case(3, LORA, zero={"offload_optimizer": CPU, "offload_param": CPU}),
    "lora3-experts": Case(3, LORA | RECOMPUTED, "mixtral"),
    **{f"recomputed{stage}": Case(stage, RECOMPUTED, "gpt2") for stage in range(4)},
    **{f"experts{stage}": Case(stage, model="mixtral") for stage in (2, 3)},
    "no-optimizer": Case(
        2,
        {"learning_rate": RATE, "weight_decay": DECAY, "warmup_steps": 2, "decay": "cosine"},
        zero={"offload_optimizer": CPU},
        config={"optimizer": None},
        rate=lambda done: RATE / 2 * (done if done < 2 else 1 + math.cos(math.pi * (done - 2) / 4)),
    ),
    "adam-with-no-decay": Case(
        1,
        config=block("optimizer", "Adam", lr=0.03, bias_correction=True, eps=1e-4),
        optimizer=functools.partial(torch.optim.Adam, lr=0.03, eps=1e-4),
    ),
    "adam-l2-elastic": Case(
        2,
        zero={"elastic_checkpoint": True},
        config=block("optimizer", "adam", **RATES, adam_w_mode=False),
        optimizer=functools.partial(torch.optim.Adam, **RATES),
    ),
    "lion": Case(
        2, config=block("optimizer", "Lion", **RATES, betas=[0.8, 0.95]), optimizer=PlainLion
    ),
    "adagrad-torch-scheduler": Case(
        3,
        zero={"offload_optimizer": CPU},
        config=block("optimizer", "Adagrad", **RATES, lr_decay=0.1)
        | block("scheduler", "StepLR", step_size=2, gamma=0.5),
        optimizer=functools.partial(torch.optim.Adagrad, **RATES, lr_decay=0.1),
        rate=lambda done: RATE * 0.5 ** (done // 2),
    ),
    "sgd-schedule-follows-run": Case(
        2,
        {"schedule_follows_run": True},
        config=block("optimizer", "SGD", lr=0.5, momentum=0.9)
        | block(
            "scheduler",
            "WarmupDecayLR",
            warmup_max_lr=0.5,
            warmup_type="linear",
            warmup_num_steps=2,
            total_num_steps=1000,
        ),
        optimizer=functools.partial(torch.optim.SGD, momentum=0.9),
        # DeepSpeed's schedulers count from -1.
        rate=lambda done: [0, 0, 0.25, 0.5, 0.375, 0.25][done],
    ),
    "capped-and-windowed": Case(3, RECOMPUTED, "gemma2"),
    "nvme-optimizer": Case(3, model="wide", zero=SWAPPED),
    "nvme-both": Case(3, RECOMPUTED, "wide", SWAPPED | {"offload_param": NVME_PARAM}),
    "nvme-parameters": Case(
        3, {}, "wide", SWAPPED | {"offload_optimizer": CPU, "offload_param": NVME_PARAM}
    ),
    "nvme-pipelined": Case(
        3,
        model="wide",
        zero=SWAPPED
        | {
            "offload_optimizer": NVME
            | {"pipeline_read": True, "pipeline_write": True, "buffer_count": 12}
        },
    ),
    "nvme-lora": Case(3, LORA, "wide", SWAPPED | {"offload_param": NVME_PARAM}),
}
BF16 = {"bf16": {"enabled": True}}
HALVED = {
    **{f"bf16-lora{stage}": Case(stage, LORA | RECOMPUTED, config=BF16) for stage in (0, 2, 3)},
    "bf16-full2": Case(2, config=BF16),
}
_KEEPING_GATHERED = ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 10}}
OTHERS = {
    **{f"fp16-{stage}": Case(stage, config=FP16) for stage in (0, 3)},
    "overflowing": Case(
        2, config={"fp16": {"enabled": True, "initial_scale_power": 21, "hysteresis": 1}}
    ),
    "unmerged": Case(
        3,
        {"lora": Lora(rank=4, alpha=12, merge=False), "steps": 2, **RECOMPUTED},
        "deep",
        {f"stage3_{key}": 0 for key in _KEEPING_GATHERED},
    ),
}
FAILING = {
    "never-finite": (Case(1, model="ruined", config=FP16), "became nan at step 6; .*bf16"),
    "no-such-layer": (
        Case(1, {"lora": Lora(rank=4, alpha=4, target_modules=["q_proj", "qkv"])}),
        "has no layer qkv that takes an adapter; choose among down_proj, ",
    ),
    "diverging": (Case(3, model="ruined", zero=SWAPPED), "the loss became nan at step 1"),
    "stray-argument": (
        Case(2, config=block("optimizer", "SGD", lr=0.1, eps=1e-8)),
        "optimizer.params are not valid: .*'eps'",
    ),
    "missing-argument": (
        Case(2, config=block("scheduler", "StepLR")),
        "scheduler.params are not valid: .*'step_size'",
    ),
    "no-rate": (Case(2, config={"optimizer": None}), "no optimizer, and run.json no learning_rate"),
}


def write_models(work):
    write_tiny_model(work / "gpt2", "gpt2")
    small = AutoConfig.from_pretrained(write_tiny_model(work / "llama")).to_diff_dict()
    GenerationConfig(eos_token_id=[1, 7]).save_pretrained(work / "llama")
    changes = {
        # DeepSpeed swaps nothing under 1 MiB. An odd size leaves pieces that are not aligned.
        "wide": {"intermediate_size": 16411},
        "mixtral": {"model_type": "mixtral", "num_local_experts": 4},
        "gemma2": {"model_type": "gemma2", "sliding_window": 5, "initializer_range": 0.1}
        | {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 2.0},
        "deep": {"num_hidden_layers": 4},
        "ruined": {"rms_norm_eps": -1.0},
    }
    for name, change in changes.items():
        shutil.copytree(work / "llama", work / name, ignore=shutil.ignore_patterns("model.*"))
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**small | change))
        model.save_pretrained(work / name, max_shard_size="5MB")


def contract_of(work, name, case):
    submission = Submission(
        id="1",
        folder=str(work / name),
        data_path=str(work / "rows.jsonl"),
        model_path=str(work / case.model),
        cache_folder=str(work / "cache"),
    )
    run = Train(
        name=name, model={"name": case.model, "kind": "folder"}, data="rows.jsonl", workers=2,
        accelerator="cpu", sequence_length=SETTINGS["sequence_length"], epochs=1,
        seed=SETTINGS["seed"], checkpoint_steps=3, pods=None, predicted=PREDICTED,
        long_rows="cut", submission=submission, **{"steps": None, "decay": "constant"} | case.run,
    )  # fmt: skip
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": case.stage, "reduce_bucket_size": 10**6, **case.zero},
        **block("optimizer", "AdamW", **RATES),
        **case.config,
    }
    return Contract(run, {key: value for key, value in config.items() if value})


@pytest.fixture(scope="module")
def work(tmp_path_factory, two_ranks):
    work = tmp_path_factory.mktemp("features")
    write_rows(work / "rows.jsonl")
    write_models(work)
    folders = []
    for name, case in (MATCHING | HALVED | OTHERS | {k: v[0] for k, v in FAILING.items()}).items():
        contract = contract_of(work, name, case)
        contract.write(work / name)
        if name in MATCHING:
            contract.write(work / f"{name}-interrupted")
            folders.append(work / f"{name}-interrupted")
        folders.append(work / name)
    two_ranks(work, folders)
    return work


def train_plainly(work, case):
    model = AutoModelForCausalLM.from_pretrained(work / case.model)
    if lora := case.run.get("lora"):
        torch.manual_seed(SETTINGS["seed"])
        layers = r".*\.(._proj|up_proj|down_proj|gate_proj|c_attn|c_fc)"
        layers = list(lora.target_modules) or layers
        settings = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=r".*\.[qkvo]_proj" if case.model == "mixtral" else layers,
            fan_in_fan_out=case.model == "gpt2",
        )
        model = peft.get_peft_model(model, settings)
    optimizer = case.optimizer(model.parameters())
    if case.rate:
        rates = map(case.rate, range(6))
        optimizer.register_step_pre_hook(
            lambda *_: optimizer.param_groups[0].update(lr=next(rates))
        )
    with (
        mock.patch.object(AutoModelForCausalLM, "from_pretrained", return_value=model),
        mock.patch("torch.optim.AdamW", return_value=optimizer),
    ):
        return reference.train_plainly(work / case.model, work / "rows.jsonl")


def log_of(work, name):
    return (work / "rank0.log").read_text().partition(f"case {name}\n")[2].partition("case ")[0]


def saved_weights(work, name):
    [file] = work.glob(f"{name}/checkpoints/step-6/mp_rank_00_model_states.pt")
    return torch.load(file, weights_only=False)["module"]


@pytest.mark.parametrize("name", MATCHING)
def test_a_restarted_run_and_its_export_match_plain_pytorch(work, name):
    losses, model = train_plainly(work, MATCHING[name])
    assert "starts at step 4" in log_of(work, name)
    assert losses_in(work / name / "metrics.jsonl") == pytest.approx(losses, abs=1e-4)
    assert output_difference(work / name / "model", model) < 1e-3


@pytest.mark.parametrize("name", HALVED)
def test_bf16_stays_close(work, name):
    losses, _ = train_plainly(work, HALVED[name])
    assert losses_in(work / name / "metrics.jsonl") == pytest.approx(losses, abs=0.02)
    assert AutoModelForCausalLM.from_pretrained(work / name / "model").dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["fp16-0", "fp16-3"])
def test_fp16_stays_close_under_its_loss_scale(work, name):
    norms, lines = [], lines_in(work / name / "metrics.jsonl")
    losses, _ = reference.train_plainly(work / "llama", work / "rows.jsonl", norms)
    assert [line["loss"] for line in lines] == pytest.approx(losses, abs=0.005)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=0.02)


def test_steps_that_overflow_fp16_are_skipped_until_the_scale_fits(work):
    lines = lines_in(work / "overflowing/metrics.jsonl")
    assert "step 1 overflowed, and has not changed the weights" in log_of(work, "overflowing")
    assert (len(lines), lines[0].get("grad_norm")) == (6, None)
    assert any(line.get("grad_norm") for line in lines)


def test_stage_3_with_lora_holds_one_recomputed_layer_at_a_time(work):
    assert int(re.search(r"MLP, (\d+) whole", log_of(work, "unmerged"))[1]) <= 1


def test_an_unmerged_adapter_is_the_only_export_and_is_whole(work):
    assert not (work / "unmerged/model").exists()
    assert (work / "unmerged/adapter/tokenizer.json").exists()
    tensors = load_file(work / "unmerged/adapter/adapter_model.safetensors")
    assert len(tensors) == 4 * 7 * 2
    assert all(min(tensor.shape) == 4 and tensor.any() for tensor in tensors.values())


@pytest.mark.parametrize("name", ["lora0", "lora3-recomputed", "lora3-conv1d", "lora3-experts"])
def test_the_adapter_on_its_base_is_the_merged_model(work, name):
    base = AutoModelForCausalLM.from_pretrained(work / MATCHING[name].model)
    assert output_difference(work / name / "model", base) > 1e-2
    adapted = peft.PeftModel.from_pretrained(base, work / name / "adapter")
    assert output_difference(work / name / "model", adapted) < 1e-5
    assert adapted.peft_config["default"].base_model_name_or_path == MATCHING[name].model


def test_an_export_keeps_the_published_names_and_the_generation_settings(work):
    names = [
        load_file(work / f / "model.safetensors").keys() for f in ("mixtral", "experts3/model")
    ]
    assert names[0] == names[1]
    assert GenerationConfig.from_pretrained(work / "lora0/model").eos_token_id == [1, 7]


def test_checkpoints_leave_out_frozen_weights_and_second_copies(work):
    assert {name.split(".")[-3] for name in saved_weights(work, "lora0-conv1d")} == {
        "lora_A",
        "lora_B",
    }
    assert not saved_weights(work, "recomputed2")
    sizes = [file.stat().st_size for file in work.glob("nvme-lora/checkpoints/step-6/**/*")]
    assert sum(sizes) < sum(file.stat().st_size for file in work.glob("wide/*.safetensors"))


def test_checkpointing_runs_each_layer_again(work):
    once, twice = (
        int(re.search(r"(\d+) passes through", log_of(work, name))[1])
        for name in ("lora1", "lora2-recomputed")
    )
    assert twice == 2 * once > 0


def test_no_model_here_falls_back_from_a_fast_path(work):
    for name in MATCHING | HALVED | OTHERS:
        assert "fast paths: packing, sliced loss" in log_of(work, name), name


def test_nvme_reaches_the_disk_and_leaves_nothing_there(work):
    for name in "nvme-optimizer", "nvme-both", "nvme-pipelined":
        assert list(work.glob(f"{name}/checkpoints/step-6/offloaded_tensors/*/exp_avg-*.swp"))
    for name in "nvme-both", "nvme-parameters", "nvme-lora":
        assert f".zerolab-swap-{name}-1/zero_stage_3/float32params/rank0/" in log_of(work, name)
    assert not list(work.glob(".zerolab-swap-*"))


@pytest.mark.parametrize("name", ["lora0", "diverging", "no-rate"])
def test_peaks_are_recorded_whether_or_not_the_run_ends_well(work, name):
    memory = Memory(**json.loads((work / name / "memory.json").read_text()))
    assert (memory.predicted, memory.ranks[0].rank) == (PREDICTED, 0)
    if name not in FAILING:  # failing ranks do not wait for each other
        assert (memory.step, len(memory.ranks)) == (6, 2)
    for rank in memory.ranks:
        assert rank.gpu_allocated_bytes is None
        assert 2**27 < rank.host_bytes < 2**33


@pytest.mark.parametrize("name", FAILING)
def test_a_failure_says_why(work, name):
    assert re.search(f"refused: .*{FAILING[name][1]}", log_of(work, name))
    assert name == "never-finite" or not list(work.glob(f"{name}/checkpoints/step-*"))

"""What we resolve, real DeepSpeed parses; and "auto" becomes what Hugging Face makes of it."""

import copy
import json
import random
from types import SimpleNamespace

import deepspeed.runtime.config as parser
import pytest
import torch
from deepspeed.runtime import lr_schedules
from deepspeed_files import SHARED_DATA, check, needs_shared_data, nested
from hypothesis import given, settings
from sized_labs import labs, planned
from transformers import TrainingArguments
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

from zerolab.lab.deepspeed_file import read_deepspeed_file
from zerolab.plan.deepspeed import Values, examine, kinds, migrations, optimizers, resolve
from zerolab.plan.deepspeed.keys import TOP
from zerolab.plan.deepspeed.schedulers import OWN_SCHEDULERS, REQUIRED

ODD_VALUES = [None, "auto", True, False, 0, -1, 1, 2, 0.5, 1.5, 5e8, "5e8", "true", "x", [], {}]


@pytest.fixture
def parse(monkeypatch):
    def parse_for(config, workers):
        ranks = SimpleNamespace(get_rank=lambda: 0, get_world_size=lambda: workers)
        monkeypatch.setattr(parser, "dist", ranks)
        text = json.dumps(config, allow_nan=False)
        assert '"auto"' not in text
        parsed = parser.DeepSpeedConfig(json.loads(text))
        if parsed.scheduler_name in OWN_SCHEDULERS:
            optimizer = torch.optim.AdamW([torch.zeros(1)])
            getattr(lr_schedules, parsed.scheduler_name)(optimizer, **parsed.scheduler_params)
        return parsed

    return parse_for


def leaves(keys, parent=""):
    for key, kind in keys.items():
        if isinstance(kind, kinds.Block):
            yield f"{parent}{key}", kind
            yield from leaves(kind.keys, f"{parent}{key}.")
        elif key != "use_gds":  # the parser wants a GPU for it
            yield f"{parent}{key}", kind


KEYS = dict(leaves(TOP))
OLD_KEYS = [*migrations.RENAMED, *migrations.OFFLOAD_FLAGS, *migrations.REMOVED_FEATURES]
OLD_KEYS += [*migrations.OBSOLETE, migrations.PIN_FLAG]


def some_value(rng, kind):
    if rng.random() < 0.25 or kind is None:
        return copy.deepcopy(rng.choice(ODD_VALUES))
    if isinstance(kind, kinds.Several):
        return [some_value(rng, kind.item) for _ in range(kind.count or 1)]
    if isinstance(kind, kinds.Real):
        return rng.choice([kind.least, min(kind.most, 2), min(kind.most, 8), "auto"])
    usual = {kinds.Flag: (True, False, "auto"), kinds.Block: ({},), kinds.Text: ("/scratch",)}
    return copy.copy(rng.choice(getattr(kind, "choices", None) or usual[type(kind)]))


def some_file(rng):
    scheduler = rng.choice(list(OWN_SCHEDULERS))
    settings = {
        "zero.stage": rng.choice([0, 1, 2, 3, 3, "auto"]),
        "zero.offload_optimizer.device": rng.choice(["none", "cpu"]),
        "bf16.enabled": rng.choice([False, "auto"]),
        "fp16.enabled": rng.choice([False, True, "auto"]),
        "optimizer.type": "AdamW",
        "scheduler.type": scheduler,
    }
    for key in REQUIRED.get(scheduler, ()):
        settings[f"scheduler.params.{key}"] = 2
    keys = KEYS | dict.fromkeys(OLD_KEYS)
    keys |= dict(leaves(OWN_SCHEDULERS[scheduler], "scheduler.params."))
    keys |= dict(leaves(optimizers.COMMON, "optimizer.params."))
    # Keys of one block are the likeliest to clash.
    block = rng.choice(list(keys)).partition(".")[0]
    related = [path for path in keys if path.startswith(block)]
    config = nested(settings)
    for path in rng.choices(related, k=3) + rng.choices(list(keys), k=2):
        *blocks, key = path.split(".")
        place = config
        for name in blocks:
            if not isinstance(place.get(name), dict):
                place[name] = {}
            place = place[name]
        place[key] = some_value(rng, keys[path])
    return config


@pytest.mark.parametrize("seed", range(3))
def test_deepspeed_parses_whatever_we_resolve(parse, seed):
    rng, passed = random.Random(seed), 0
    for _ in range(400):
        config, workers = some_file(rng), rng.choice([1, 2, 8])
        outcome = check(config, workers, hidden_size=rng.choice([None, 896]))
        if not outcome.problems:
            passed += 1
            parse(outcome.config, workers)
            again = check(outcome.config, workers)
            assert (again.problems, again.config) == ([], outcome.config), config
    assert 80 < passed < 320, "the files must be neither all good nor all bad"


@needs_shared_data
def test_deepspeed_parses_the_real_files_that_we_resolve(parse):
    files = sorted((SHARED_DATA / "ds-configs").glob("*.json"))
    outcomes = [check(read_deepspeed_file(file), 8) for file in files]
    stages = {parse(o.config, 8).zero_optimization_stage for o in outcomes if not o.problems}
    assert stages >= {0, 2, 3}


@pytest.mark.parametrize("hidden_size", [576, 896, 4096, 5120])
@pytest.mark.parametrize("warmup_steps", [0, 7])
def test_auto_becomes_what_hugging_face_makes_of_it(hidden_size, warmup_steps):
    auto = [
        *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
        *("gradient_clipping", "bf16.enabled", "fp16.enabled", "zero.reduce_bucket_size"),
        *("zero.stage3_prefetch_bucket_size", "zero.stage3_param_persistence_threshold"),
        *(f"optimizer.params.{key}" for key in ("lr", "betas", "eps", "weight_decay")),
        *(f"scheduler.params.warmup_{key}" for key in ("min_lr", "max_lr", "num_steps")),
        "scheduler.params.total_num_steps",
    ]
    settings = {"zero.stage": 3, "optimizer.type": "AdamW", "scheduler.type": "WarmupDecayLR"}
    config = nested(settings | dict.fromkeys(auto, "auto"))
    # Real TrainingArguments would start a process group.
    arguments = SimpleNamespace(
        world_size=2,
        per_device_train_batch_size=3,
        gradient_accumulation_steps=4,
        learning_rate=3e-4,
        weight_decay=0.1,
        max_grad_norm=0.5,
        adam_beta1=TrainingArguments.adam_beta1,
        adam_beta2=TrainingArguments.adam_beta2,
        adam_epsilon=TrainingArguments.adam_epsilon,
        bf16=True,
        get_warmup_steps=lambda total: warmup_steps,
        **dict.fromkeys(("fp16", "fp16_full_eval", "bf16_full_eval", "save_on_each_node"), False),
    )
    theirs = HfTrainerDeepSpeedConfig(copy.deepcopy(config))
    theirs.trainer_config_process(arguments)
    model = SimpleNamespace(config=SimpleNamespace(hidden_size=hidden_size))
    theirs.trainer_config_finalize(arguments, model, 70)
    values = Values(2, 3, 4, "bf16", hidden_size, 3e-4, 0.1, 0.5, 70, warmup_steps)
    assert resolve(examine(config), values).config == theirs.config


def test_deepspeed_parses_every_config_that_a_plan_publishes(parse):
    offloads = set()

    @settings(max_examples=80)
    @given(labs())
    def check_lab(lab):
        for run in lab["runs"].values():
            run["check_memory"] = False
        for run in planned(lab).runs.values():
            # The parser refuses fp16 on a CPU.
            config = run.contract.ds_config | {"fp16": {"enabled": False}}
            parsed = parse(config, run.batch.workers)
            assert parsed.zero_optimization_stage == run.zero.stage
            assert parsed.train_batch_size == run.batch.global_batch
            offloads.add(run.zero.offload)

    check_lab()
    assert offloads == {"none", "optimizer", "all", "nvme"}

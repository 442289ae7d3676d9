import pytest
from deepspeed_files import check, in_full, nested

from zerolab.plan.deepspeed import Values, examine, resolve, unsupported_by_loop

BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
FROM_THE_RUN = {
    "gradient_clipping": 0.5,
    "optimizer.params.lr": 3e-4,
    "optimizer.params.weight_decay": 0.1,
    "scheduler.params.warmup_max_lr": 3e-4,
    "scheduler.params.warmup_num_steps": 7,
    "scheduler.params.total_num_steps": 70,
    "zero.reduce_bucket_size": 2048 * 2048,
    "zero.stage3_prefetch_bucket_size": 3774873,
    "zero.stage3_param_persistence_threshold": 20480,
    "fp16.enabled": True,
}
ALL_AUTO = nested(
    {"zero.stage": 3, "optimizer.type": "AdamW", "scheduler.type": "WarmupDecayLR"}
    | dict.fromkeys(FROM_THE_RUN, "auto")
)


def batch(*sizes):
    return {key: size for key, size in zip(BATCH, sizes, strict=True) if size}


def test_auto_takes_the_runs_values_without_a_note():
    values = Values(2, 3, 4, "fp16", 2048, 3e-4, 0.1, 0.5, total_steps=70, warmup_steps=7)
    resolved = resolve(examine(ALL_AUTO), values)
    expected = {"zero.stage": 3, "optimizer.type": "AdamW", "scheduler.type": "WarmupDecayLR"}
    assert resolved.config == nested(
        expected | FROM_THE_RUN | batch(24, 3, 4) | {"bf16.enabled": False}
    )
    assert (resolved.notes, resolved.total_steps_is_default) == ([], False)


@pytest.mark.parametrize("path", [in_full(path) for path in FROM_THE_RUN])
def test_without_a_run_auto_takes_a_default_that_a_note_states(path):
    outcome = check(ALL_AUTO)
    (note,) = outcome.noted(path)
    assert str(outcome.at(path)).lower() in note


def test_an_unknown_length_is_flagged():
    assert resolve(examine(ALL_AUTO), Values(1, 1, 1)).total_steps_is_default


def test_a_pinned_rate_stays_and_fills_the_schedulers_peak():
    settings = {"optimizer.type": "Adam", "optimizer.params.lr": 0.1, "scheduler.type": "WarmupLR"}
    outcome = check(nested(settings | {"scheduler.params.warmup_max_lr": "auto"}), learning_rate=1)
    assert outcome.at("optimizer.params.lr") == outcome.at("scheduler.params.warmup_max_lr") == 0.1


@pytest.mark.parametrize(
    ("written", "global_batch", "expected"),
    [
        (("auto", "auto", "auto"), None, (4, 1, 1)),
        (("auto", "auto", "auto"), 32, (32, 1, 8)),
        (("auto", 2, "auto"), 32, (32, 2, 4)),
        (("auto", "auto", 2), 32, (32, 4, 2)),
        ((32, None, None), None, (32, 8, 1)),
        ((32, 2, None), 32, (32, 2, 4)),
        ((None, 2, 3), None, (24, 2, 3)),
    ],
)
def test_the_batch_is_completed(written, global_batch, expected):
    outcome = check(batch(*written), 4, global_batch)
    assert (outcome.problems, tuple(map(outcome.at, BATCH))) == ([], expected)


@pytest.mark.parametrize(
    ("written", "global_batch", "words"),
    [
        ((256, 2, None), None, "use 252 or 266"),
        ((8, 1, 8), None, "= 56"),
        ((14, None, None), 28, "is 14, and the global batch asked for is 28"),
        ((None, 1, 1), 28, "use 7"),
    ],
)
def test_a_batch_that_does_not_multiply_gets_the_nearest_that_does(written, global_batch, words):
    (problem,) = check(batch(*written), 7, global_batch).problems
    assert words in str(problem)


def test_a_run_cannot_overrule_the_files_batch():
    (problem,) = resolve(examine(batch(None, 2, None)), Values(1, 4, 1)).problems
    assert problem.path == "train_micro_batch_size_per_gpu"


@pytest.mark.parametrize(
    ("bf16", "fp16", "precisions"),
    [
        ("auto", "auto", ("bf16", "fp16", "fp32")),
        (None, "auto", ("fp16", "bf16", "fp32")),
        ("auto", False, ("bf16", "fp32")),
        ("auto", True, ("fp16",)),
        (False, False, ("fp32",)),
        (None, None, ("fp32", "bf16", "fp16")),
    ],
)
def test_a_run_may_use_the_precisions_that_the_file_leaves_open(bf16, fp16, precisions):
    config = nested({"bf16.enabled": bf16, "fp16.enabled": fp16})
    assert examine(config).precisions == precisions
    for precision in "bf16", "fp16", "fp32":
        outcome = check(config, precision=precision)
        assert bool(outcome.problems) == (precision not in precisions)
        assert outcome.at("bf16.enabled") == (precision == "bf16")


@pytest.mark.parametrize(("device", "stage"), [("none", 2), ("cpu", 3)])
def test_an_auto_stage_is_one_that_honours_the_offload(device, stage):
    outcome = check(nested({"zero.stage": "auto", "zero.offload_param.device": device}))
    assert (outcome.problems, outcome.at("zero_optimization.stage")) == ([], stage)


def test_defaults_that_deepspeed_has_changed_are_written_out():
    outcome = check(nested({"zero.stage": 2, "zero.offload_optimizer.device": "cpu"}))
    assert outcome.at("gradient_clipping") == 1
    assert outcome.at("zero_optimization.offload_optimizer.pin_memory") is True


@pytest.mark.parametrize(
    ("path", "off", "on"),
    [
        ("tensor_parallel.autotp_size", 1, 2),
        ("optimizer.params.bias_correction", True, False),
        ("wandb.enabled", False, True),
        ("optimizer.type", "Lion", "Muon"),
        ("data_types.grad_accum_dtype", "bf16", "fp32"),
    ],
)
def test_valid_features_that_the_loop_lacks_are_named_when_on(path, off, on):
    for value, expected in (off, []), (on, [in_full(path)]):
        settings = {"zero.stage": 3, "bf16.enabled": True, "optimizer.type": "Adam", path: value}
        outcome = check(nested(settings))
        assert outcome.problems == []
        assert [problem.path for problem in unsupported_by_loop(outcome.config)] == expected

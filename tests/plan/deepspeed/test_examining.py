import copy

import pytest
from deepspeed_files import check, in_full, nested

from zerolab.plan.deepspeed import examine

STAGE_3 = {"zero.stage": 3}
CPU_PARAMS = {"zero.offload_param.device": "cpu"}
CPU_OPTIMIZER = {"zero.offload_optimizer.device": "cpu"}
NVME_OPTIMIZER = {"zero.offload_optimizer.device": "nvme"}
ADAM = {"optimizer.type": "AdamW"}


def only_problem(settings):
    (problem,) = check(nested(settings)).problems
    return problem


@pytest.mark.parametrize(
    ("path", "value", "meant"),
    [
        ("zero_optimisation", {"stage": 2}, "zero_optimization"),
        ("zeroOptimization", {"stage": 2}, "zero_optimization"),
        ("zero_optimizer", {"stage": 2}, "zero_optimization"),
        ("zero", {"stage": 2}, "zero_optimization"),
        ("zero_stage", 2, "zero_optimization.stage"),
        ("optimiser", {"type": "AdamW"}, "optimizer"),
        ("BF16", {"enabled": True}, "bf16"),
        ("bfp16", {"enabled": True}, "bf16"),
        ("gradient_cliping", 1, "gradient_clipping"),
        ("grad_clip", 1, "gradient_clipping"),
        ("gradient_clipping ", 1, "gradient_clipping"),
        ("max_grad_norm", 1, "gradient_clipping"),
        ("gradient_accumulation", 2, "gradient_accumulation_steps"),
        ("grad_accum_steps", 2, "gradient_accumulation_steps"),
        ("train_micro_batch_size_per_device", 2, "train_micro_batch_size_per_gpu"),
        ("train_micro_batch_size", 2, "train_micro_batch_size_per_gpu"),
        ("micro_batch_per_gpu", 2, "train_micro_batch_size_per_gpu"),
        ("wall_clock_breakdwon", True, "wall_clock_breakdown"),
        ("aio.queue_dept", 8, "queue_depth"),
        ("activation_checkpointing.num_checkpoints", 8, "number_checkpoints"),
        ("zero.stage3_sub_group_size", 8, "sub_group_size"),
        ("zero.offload_params", {"device": "cpu"}, "offload_param"),
        ("zero.overlap_communication", True, "overlap_comm"),
        ("fp16.enable", True, "enabled"),
    ],
)
def test_a_misspelt_key_is_refused_with_the_right_one(path, value, meant):
    problem = only_problem({path: value})
    assert (problem.path, problem.fix) == (in_full(path), f"did you mean {meant}?")


@pytest.mark.parametrize(
    ("path", "value", "place"),
    [
        ("offload_optimizer", {"device": "cpu"}, "zero_optimization"),
        ("stage3_max_live_parameters", 1, "zero_optimization"),
        ("gather_16bit_weights_on_model_save", True, "zero_optimization.stage3_gather_16bit"),
        ("zero.offload_optimizer.offload_param", {}, "zero_optimization"),
        ("zero.gradient_clipping", 1, "the top level"),
        ("zero.aio", {}, "the top level"),
        ("loss_scale", 0, "fp16"),
        ("optimizer.lr", 0.1, "optimizer.params"),
        ("deepspeed", {"zero_optimization": {"stage": 2}}, "the top level"),
    ],
)
def test_a_misplaced_key_is_refused_with_its_place(path, value, place):
    problem = only_problem({**STAGE_3, **ADAM, path: value})
    assert problem.path == in_full(path)
    assert place in problem.fix


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("_comment", "for the A100s"),
        ("zero.// why", "comments may stand even in a strict block"),
        ("seed", 1),
        ("flops_profiler.output_file", None),
        ("device", "cuda"),
        ("eval_batch_size", 4),
        ("steps_per_epoch", 4),
        ("gradient_checkpointing", True),
        ("model_parallel_size", 1),
        ("checkpoint_dir", "out"),
        ("tensorboard_dir", "out"),
        ("lora", {"rank": 8}),
        ("comms_config", {"verbose": False}),
        ("activation_checkpointing.enabled", True),
    ],
)
def test_a_key_without_effect_is_left_out_with_a_note(path, value):
    outcome = check(nested({**STAGE_3, path: value}))
    assert outcome.problems == []
    assert outcome.noted(in_full(path))
    with pytest.raises(KeyError):
        outcome.at(in_full(path))


@pytest.mark.parametrize(
    ("settings", "path", "words"),
    [
        ({"zero.stage": 2, **CPU_PARAMS}, "zero.offload_param.device", "stage 3"),
        ({"zero.stage": 2, "zero.cpu_offload_param": True}, "zero.cpu_offload_param", "stage 3"),
        (CPU_OPTIMIZER, "zero.offload_optimizer.device", "stage 0"),
        (
            {"zero.stage": 2, **NVME_OPTIMIZER, "zero.offload_optimizer.nvme_path": "/x"},
            "zero.offload_optimizer.device",
            "stage 3",
        ),
        ({**STAGE_3, **NVME_OPTIMIZER}, "zero.offload_optimizer.nvme_path", "missing"),
        ({"fp16.enabled": True, "bfloat16.enabled": True}, "bfloat16.enabled", "fp16"),
        ({**STAGE_3, "prescale_gradients": True}, "prescale_gradients", "reduce_scatter"),
        ({"zero.stage": 2, "zero.zenflow": {}}, "zero.zenflow", "offload"),
        ({"zero.stage": 2, "zero.compute_grad_norm": False}, "zero.compute_grad_norm", "clipping"),
        ({"tensor_parallel.autotp_size": 4}, "tensor_parallel.autotp_size", "2 worker"),
        ({"amp.enabled": True}, "amp", "removed"),
        ({"optimizer.type": "OneBitLamb"}, "optimizer.type", "use Lamb"),
        ({"optimizer.type": "AdamWW"}, "optimizer.type", "did you mean AdamW"),
        ({**STAGE_3, "optimizer.type": "SGD"}, "optimizer.type", "zero_allow_untested_optimizer"),
        ({**ADAM, "optimizer.params.momentum": 0.9}, "optimizer.params.momentum", "SGD"),
        ({"scheduler.type": "WarmupDecayLR"}, "scheduler.params.total_num_steps", "missing"),
        ({"scheduler.type": "StepLR"}, "scheduler.params.step_size", "missing"),
        (
            {"scheduler.type": "OneCycleLR", "scheduler.params.max_lr": 0.1},
            "scheduler.params.total_steps",
            "missing",
        ),
        (
            {"scheduler.type": "WarmupLR", "scheduler.params.total_num_steps": 9},
            "scheduler.params.total_num_steps",
            "WarmupDecayLR",
        ),
        ({"bf16": True}, "bf16", '{"enabled": true}'),
        ({"zero.reduce_bucket_size": "500MB"}, "zero.reduce_bucket_size", "no unit"),
        ({"train_batch_size": 2.5}, "train_batch_size", "whole"),
        ({"memory_optimization.enabled": True}, "memory_optimization", "remove"),
        ({"model_type": "llama"}, "model_type", "name a DeepSpeed file"),
    ],
)
def test_a_setting_that_fails_or_is_ignored_is_refused(settings, path, words):
    problem = only_problem(settings)
    assert problem.path == in_full(path)
    assert words in str(problem)


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        ({"zero.stage": 4, **CPU_PARAMS}, "zero.stage"),
        ({"zero.stage": None, **CPU_PARAMS}, "zero.stage"),
        ({"zero.stgae": 3, **CPU_PARAMS}, "zero.stgae"),
        ({"stage": 3, **CPU_PARAMS}, "stage"),
        ({**STAGE_3, **NVME_OPTIMIZER, "zero.nvme_path": "/x"}, "zero.nvme_path"),
        ({"optimizer.tpye": "Adam"}, "optimizer.tpye"),
        (
            {"scheduler.type": "WarmupDecayLR", "scheduler.params.total_steps_num": 9},
            "scheduler.params.total_steps_num",
        ),
    ],
)
def test_one_slip_is_one_problem(settings, path):
    assert only_problem(settings).path == in_full(path)


def test_every_fault_is_reported_at_once():
    settings = {"zero.stage": 1, "zero.stage3_typo": 1, **CPU_PARAMS, "grad_clip": 1, "fp16": 1}
    assert len(check(nested(settings)).problems) == 4


@pytest.mark.parametrize(
    ("old", "value", "new", "expected"),
    [
        ("zero.cpu_offload", True, "zero.offload_optimizer.device", "cpu"),
        ("zero.cpu_offload_params", True, "zero.offload_param.device", "cpu"),
        ("zero.max_live_parameters", 5, "zero.stage3_max_live_parameters", 5),
        (
            "zero.stage3_gather_fp16_weights_on_model_save",
            True,
            "zero.stage3_gather_16bit_weights_on_model_save",
            True,
        ),
        ("zero_optimization", True, "zero.stage", 1),
        ("bfloat16", {"enabled": True}, "bf16.enabled", True),
        ("aio.thread_count", 4, "aio.intra_op_parallelism", 4),
        ("fp32_allreduce", True, "communication_data_type", "fp32"),
        ("optimizer.params.max_grad_norm", 0.5, "gradient_clipping", 0.5),
        ("gradient_clipping", -1, "gradient_clipping", 0.0),
        ("fp16.min_loss_scale", 0.01, "fp16.min_loss_scale", 1),
        ("zero.sub_group_size", "5e8", "zero.sub_group_size", 500_000_000),
        ("zero.reduce_bucket_size", 15099494.4, "zero.reduce_bucket_size", 15099494),
        ("scheduler.params.warmup_type", "cosine", "scheduler.params.warmup_type", "log"),
    ],
)
def test_an_old_spelling_is_migrated_with_a_note(old, value, new, expected):
    outcome = check(nested({**STAGE_3, **ADAM, "scheduler.type": "WarmupLR", old: value}))
    assert (outcome.problems, outcome.at(in_full(new))) == ([], expected)
    assert type(outcome.at(in_full(new))) is type(expected)
    assert outcome.noted(in_full(old))


def test_an_old_and_a_new_spelling_must_agree():
    problem = only_problem({**STAGE_3, "zero.cpu_offload": False, **CPU_OPTIMIZER})
    assert problem.path == "zero_optimization.cpu_offload"
    assert check(nested({**STAGE_3, "zero.cpu_offload": True, **CPU_OPTIMIZER})).problems == []


def test_a_removed_feature_that_is_off_is_left_out():
    outcome = check({"amp": {"enabled": False, "opt_level": "O2"}})
    assert (outcome.problems, "amp" in outcome.config) == ([], False)
    assert outcome.noted("amp")


def test_keys_of_another_stage_stay_and_get_a_note():
    outcome = check(nested({"zero.stage": 2, "zero.stage3_max_live_parameters": 5}))
    assert outcome.at("zero_optimization.stage3_max_live_parameters") == 5
    assert outcome.noted("zero_optimization") == [
        "zero_optimization: no effect at stage 2: stage3_max_live_parameters"
    ]


def test_examining_leaves_its_input_alone():
    config = nested({"zero.stage": 2, "zero.cpu_offload": True, "train_batch_size": "auto"})
    before = copy.deepcopy(config)
    examine(config)
    assert config == before


@pytest.mark.parametrize(
    ("name", "params", "key"),
    [
        ("StepLR", {"step_size": 0}, "step_size"),
        ("CosineAnnealingLR", {"T_max": "long"}, "T_max"),
        ("CyclicLR", {"base_lr": 0.1, "max_lr": 0.2, "step_size_up": 0}, "step_size_up"),
        ("LinearLR", {"start_factor": 0}, "start_factor"),
        (
            "OneCycle",
            {"cycle_min_lr": 0.1, "cycle_max_lr": 0.2, "cycle_max_mom": 1},
            "cycle_max_mom",
        ),
    ],
)
def test_a_schedulers_value_on_which_it_would_fail_is_refused(name, params, key):
    problem = only_problem({"scheduler.type": name, "scheduler.params": params})
    assert problem.path == f"scheduler.params.{key}"


def test_a_beta_of_1_is_refused():
    assert "below 1" in only_problem(ADAM | {"optimizer.params.betas": [0.9, 1]}).fix

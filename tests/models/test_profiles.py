"""The tracer against the counted families and against real tensors, and profiles in the lock."""

import json
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
from labs import edited, example, plan_of, problems_of, write_stack, write_tiny_model
from memory_data import LLAMA_7B, LLAMA_8B, decoder
from traced import profile_of, tracing_here

from zerolab.lab.problems import InvalidLabError
from zerolab.lab.stack import find_stack
from zerolab.models import tracer
from zerolab.models.families import family_shape
from zerolab.models.tracing import profiler
from zerolab.plan.load import load_plan
from zerolab.plan.memory import Setting
from zerolab.plan.memory.activations import activations
from zerolab.plan.memory.traced import token_bytes, trace_for

RUN = "optimization-run"
NEOX = decoder(64, 3, 4, 4, 256, 100, "gpt_neox", max_position_embeddings=128)


def lab_with(folder, config, **run):
    (folder / "m.json").write_text(json.dumps(config))
    return example(model=str(folder / "m.json"), sequence_length=None, **run)


def setting(**keys):
    usual = {"ranks": 1, "stage": 2, "micro_batch": 2, "sequence_length": 1024, "own_loop": True}
    return Setting(**usual | keys)


@pytest.mark.parametrize(
    "config",
    [
        LLAMA_8B,
        {"model_type": "mistral", "sliding_window": 256},
        {"model_type": "qwen2", "num_key_value_heads": 8},
        {"model_type": "qwen3", "num_key_value_heads": 8},
        {"model_type": "gemma2"},
        {"model_type": "mixtral"},
        {"model_type": "qwen3_moe"},
        {"model_type": "gpt2"},
    ],
    ids=lambda config: config["model_type"],
)
def test_a_counted_family_keeps_what_its_trace_does(config):
    config = config | {"num_hidden_layers": 8, "max_position_embeddings": 2048}
    counted, traced = family_shape(config), profile_of(config).shape
    assert (traced.profile.packs, traced.profile.sliced_loss) == (True, True)
    devices = [{}, {"capability": 75}, {"precision": "fp32"}]
    for device in [*devices, {"accelerator": "cpu", "precision": "fp32"}]:
        for rank in None, 16:
            used = setting(lora_rank=rank, **device)
            ours, real = (activations(shape, used) for shape in (counted, traced))
            assert ours.kept_bytes == pytest.approx(real.kept_bytes, rel=0.1), used
            ours, real = (
                activations(s, replace(used, checkpointing=True)) for s in (counted, traced)
            )
            whole = (each.kept_bytes + each.working_bytes for each in (ours, real))
            assert 0.9 < next(whole) / next(whole) < 1.25, used


def test_grouped_heads_get_a_fused_kernel_on_every_card():
    profile = profile_of(
        LLAMA_8B | {"num_hidden_layers": 8, "max_position_embeddings": 2048}
    ).shape.profile
    cards = {}, {"capability": 75}, {"precision": "fp32"}
    kernels = [trace_for(profile, setting(**card)).attention for card in cards]
    assert kernels == [("flash",), ("memory-efficient",), ("memory-efficient",)]


def test_scores_that_are_kept_grow_with_the_square_of_the_length():
    shape = profile_of(
        {"model_type": "gemma2", "num_hidden_layers": 8, "max_position_embeddings": 2048}
    ).shape
    short, long = (
        activations(shape, setting(sequence_length=n)).kept_bytes for n in (2**14, 2**15)
    )
    assert 3.5 < long / short < 4


@pytest.mark.parametrize("family", ["mamba2", "qwen3_5_text"])
def test_layers_that_pad_a_row_to_whole_chunks_are_planned_with_that_padding(family):
    config = {"model_type": family, "num_hidden_layers": 4, "max_position_embeddings": 2048}
    shape, lengths = profile_of(config).shape, (37, 67, 131, 263, 521)
    with mock.patch.multiple(profiler, _LENGTHS=lengths, _MOST_OPERATIONS=10**6):
        exact = profiler.profile(config).shape.profile
    for length, row in zip(lengths, trace_for(exact, setting()).rows, strict=True):
        kinds = token_bytes(shape.profile, setting(sequence_length=length)).kinds
        planned = length * sum(count * kept for count, kept, _ in kinds)
        real = sum(count * kept for count, kept in zip(exact.calls, row.kept, strict=True))
        assert 0.98 < planned / real < 1.7, length


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}, "has no own models"),
        ({"model_type": ["llama"]}, "has no ['llama'] models"),
        ({"model_type": "t5"}, "t5 is an encoder-decoder model"),
        ({"model_type": "bert"}, "both directions (is_decoder is false)"),
        ({"model_type": "vit"}, "vit is not a language model"),
        (LLAMA_7B | {"is_causal": False}, "both directions"),
        (LLAMA_7B | {"hidden_act": "swoosh"}, "hidden_act is 'swoosh', which it does not know"),
        (NEOX | {"hidden_act": "swoosh"}, "hidden_act is 'swoosh', which it does not know"),
        (LLAMA_7B | {"rope_scaling": {"rope_type": "spiral"}}, "rope_type is 'spiral'"),
        (decoder(60, 2, 4, 4, 64, 100, "olmo2"), "olmo2 model"),  # heads of 15 values
        (LLAMA_7B | {"quantization_config": {"quant_method": "awq"}}, "for inference (awq)"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_by_name_and_can_be_parked(
    tmp_path, config, words
):
    with tracing_here():
        [problem] = problems_of(tmp_path, lab := lab_with(tmp_path, config))
        assert (problem.path, "m.json" in problem.message) == (f"runs.{RUN}.model", True)
        assert words in problem.message
        assert "`enabled: false`" in problem.fix
        plan = plan_of(tmp_path, edited(lab, {f"runs.{RUN}.check_memory": False}))
        assert "memory was not checked" in str(plan.findings.notes)
        script = {"check_memory": None, "script": "train.py"}
        assert plan_of(tmp_path, lab_with(tmp_path, config, **script)).runs


def test_a_model_that_the_hub_has_not_given_is_no_pass(tmp_path):
    [problem] = problems_of(tmp_path, example(model="acme/offline"))
    assert "acme/offline takes cannot be known: it is not locked yet" in problem.message
    assert "check_memory: false" in problem.fix


def test_a_tokenizer_must_suit_the_model_and_the_data(tmp_path):
    lab = example(model=str(write_tiny_model(tmp_path / "tiny")), sequence_length=16)
    [problem] = problems_of(tmp_path, edited(lab, {f"runs.{RUN}.data_format": "chat"}))
    assert (problem.path, "no chat template" in problem.message) == (
        f"runs.{RUN}.data_format",
        True,
    )
    (tmp_path / "tiny/chat_template.jinja").write_text("{{ messages }}")
    assert plan_of(tmp_path, lab).runs
    config = json.loads((file := tmp_path / "tiny/config.json").read_text())
    file.write_text(json.dumps(config | {"vocab_size": 50}))
    [problem] = problems_of(tmp_path, lab)
    assert "has 62 tokens, and vocab_size is 50" in problem.message


def test_only_plan_sets_up_torch_and_then_the_lock_is_enough(tmp_path, monkeypatch):
    stack = find_stack(str(write_stack(tmp_path, lab_with(tmp_path, NEOX))))
    # As release 0.1.0 left it, with a count and no profile.
    released = json.loads(stack.lock_file.read_text()) | {"shapes": {"0f": {"style": "other"}}}
    stack.lock_file.write_text(json.dumps(released))
    monkeypatch.setenv("ZEROLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tracer, "_is_installed", lambda *_: False)
    with pytest.raises(InvalidLabError, match=r"no profile in the lock yet\n +run `zerolab plan`"):
        load_plan(stack)
    assert not (tmp_path / "cache").exists()

    def install(folder, _pins):
        (folder / "bin").mkdir()
        (folder / "bin/python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
        (folder / "bin/python").chmod(0o755)

    monkeypatch.setattr(tracer, "_install", install)
    shape = load_plan(stack, may_set_up=True).runs[RUN].request.model.shape
    layer = 4 * 64 + (64 * 192 + 192) + (64 * 64 + 64) + (64 * 256 + 256) + (256 * 64 + 64)
    assert shape.parameters == 2 * 100 * 64 + 3 * layer + 2 * 64
    lock = json.loads(stack.lock_file.read_text())
    assert (lock["format_version"], lock["models"]) == (1, released["models"])

    script = (
        "import sys, zerolab.cli.main; from zerolab.plan.load import load_plan;"
        "from zerolab.lab.stack import find_stack; plan = load_plan(find_stack(sys.argv[1]));"
        f"assert plan.runs['{RUN}'].memory_checked;"
        "assert not {'torch', 'transformers', 'zerolab.models.tracer'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, stack.file], check=True)


def test_what_is_installed_for_tracing_is_what_pods_have(tmp_path, monkeypatch):
    commands = []

    def run(command, **_):
        commands.append(command)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", run)
    tracer._install(tmp_path, tracer._pins())
    pins = [word.split("==") for word in commands[-1] if "==" in word]
    assert {"torch", "transformers", "peft"} <= {name for name, _ in pins}
    assert all(tracer._is_installed(name, version) for name, version in pins)


def test_tracing_needs_no_library_that_only_training_has():
    absent = "import sys; sys.modules |= dict.fromkeys(['deepspeed', 'ray', 'liger_kernel'])"
    script = f"{absent}; import zerolab.models.tracing.profiler"
    subprocess.run([sys.executable, "-c", script], check=True)

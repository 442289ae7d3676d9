"""Each fast path gives the loss and gradients of the rows taken one by one, or is not used."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from one_rank import Engine, group  # noqa: F401
from safetensors.torch import save_file

from zerolab.training.data.groups import Group
from zerolab.training.data.token_files import Row
from zerolab.training.engine import fast_paths
from zerolab.training.engine.batching import BatchPartitioner, tokens
from zerolab.training.errors import RunError
from zerolab.training.kernels import attention, losses
from zerolab.training.model import weights
from zerolab.training.patches import liger

pytestmark = pytest.mark.usefixtures("group")
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
WINDOWED = {"sliding_window": 5, **GROUPED}
CAPS = {"attn_logit_softcapping": 0.2, "final_logit_softcapping": 1.5}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}


@pytest.mark.parametrize(
    ("family", "config", "said"),
    [
        ("llama", GROUPED | {"tie_word_embeddings": True, "sliding_window": 5}, None),
        ("mistral", WINDOWED, None),
        ("gemma2", WINDOWED | CAPS, None),
        ("gpt_oss", WINDOWED | EXPERTS, None),
        ("phi", {}, None),  # its head has a bias
        ("granite", {"logits_scaling": 2.0}, "holds all logits at once: the model does more"),
        (
            "minicpm3",  # which scales what goes into its head
            {"dim_model_base": 8, "num_key_value_heads": 4},
            "holds all logits at once: the model does more",
        ),
        ("bloom", {}, "padded, not packed: the model's attention cannot be replaced"),
        (
            "lfm2",
            GROUPED | {"layer_types": ["conv", "full_attention"]},
            "padded, not packed: in this model a row's results depend on the row before it",
        ),
        (
            "llama4_text",
            GROUPED | EXPERTS | {"attention_chunk_size": 16, "intermediate_size_mlp": 48},
            "padded, not packed: the model has layers of the type chunked_attention",
        ),
    ],
)
def test_an_architecture_trains_rightly_or_says_what_it_does_without(
    family, config, said, capsys, monkeypatch
):
    monkeypatch.setattr(losses, "CPU_SLICE_LOGITS", 7 * 64)
    engine = Engine(family, **config)
    notes = [line for line in capsys.readouterr().out.splitlines() if line.startswith("note")]
    assert said in notes[-1] if said else not notes, notes
    engine.assert_like_each_row_alone()


def test_a_model_that_sees_ahead_is_stopped_before_it_trains():
    with pytest.raises(RunError, match="reads text in both directions"):
        Engine("bert", hidden_dropout_prob=0, attention_probs_dropout_prob=0)


def as_documented(query, key, value, bounds, _, __, ___, *, scale, window_size, enable_gqa):
    """What PyTorch says that its varlen kernel does, which needs a GPU."""
    places = torch.arange(len(query))
    row, back = torch.bucketize(places, bounds, right=True), places[:, None] - places
    left = window_size[0] if window_size[0] >= 0 else len(query)
    mask = (row[:, None] == row) & (back <= left) & (-back <= window_size[1])
    tensors = (tensor.transpose(0, 1) for tensor in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(
        *tensors, mask, scale=scale, enable_gqa=enable_gqa
    ).transpose(0, 1)


@pytest.mark.parametrize("varlen", ["absent", "right", "wrong"])
def test_gpu_paths_that_fail_or_miscount_fall_back_with_a_note(varlen, capsys, monkeypatch):
    def halved(logits, targets, cap):
        loss = losses.plain_kernel(logits, targets, cap)
        logits /= 2
        return loss

    def ruin_a_layer(model, _, undo):
        norm = model.model.norm
        undo.callback(setattr, norm, "forward", norm.forward)
        norm.forward = torch.neg

    def too_far(*given, window_size, **named):
        return as_documented(*given, window_size=(window_size[0] + 1, 0), **named)

    monkeypatch.setattr(fast_paths, "has_gpu_kernels", lambda _: True)
    monkeypatch.setattr(losses, "liger_kernel", halved)
    monkeypatch.setattr(liger, "install", ruin_a_layer)
    if varlen != "absent":
        monkeypatch.setattr(
            attention, "varlen_attn", too_far if varlen == "wrong" else as_documented
        )
    engine, said = Engine("mistral", **WINDOWED), capsys.readouterr().out
    assert ("note: attention runs row by row" in said) == (varlen != "right")
    assert engine.objective.in_one_kernel == (varlen == "right")
    assert "without Liger's kernel: it gives other results" in said
    assert "without Liger's kernels: the model's results would change" in said
    engine.assert_like_each_row_alone()


def test_the_sliced_loss_keeps_fp16_gradients_in_range_at_a_low_scale():
    hidden, weight = torch.full((4096, 2), 64.0).half(), torch.zeros(2, 2).half().requires_grad_()
    targets = torch.zeros(4096, dtype=torch.long)
    (losses.SlicedLoss()(hidden, weight, None, targets, 1 / 4096) / 4096).backward()
    assert weight.grad.tolist() == [[-32, -32], [32, 32]]


@given(
    st.lists(st.integers(1, 16), min_size=1, max_size=40),
    st.integers(1, 4),
    st.integers(1, 4),
    st.booleans(),
)
def test_every_row_is_dealt_once_and_all_ranks_make_as_many_passes(lengths, workers, size, packed):
    rows = [Group((Row(np.zeros(length), np.ones(length, bool)),)) for length in lengths]
    by_rank = BatchPartitioner(workers, size, 16, packed).partition(rows)
    passes = list(itertools.chain(*by_rank))
    assert sorted(map(id, itertools.chain(*passes))) == sorted(map(id, rows))
    [count] = set(map(len, by_rank))
    assert count <= math.ceil(len(rows) / workers / size)
    assert all(tokens(each) <= size * 16 if packed else len(each) <= size for each in passes)
    if packed:
        totals = [sum(map(tokens, each)) for each in by_rank]
        assert max(totals) - min(totals) <= max(lengths)


def test_an_export_with_empty_or_cut_weights_is_refused(tmp_path):
    save_file({"a": torch.zeros(4, 8), "b": torch.zeros(0)}, file := tmp_path / "x.safetensors")
    with pytest.raises(RunError, match="holds 32 of its 64 parameters"):
        weights.check(tmp_path, 64)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(RunError, match="cannot be read back"):
        weights.check(tmp_path, 32)

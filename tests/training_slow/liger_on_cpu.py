"""Run by test_liger.py, since Triton reads TRITON_INTERPRET at import."""

import sys

import numpy as np
import pytest
import triton.language as tl
from one_rank import Engine, group  # noqa: F401
from triton.language.extra import libdevice
from triton.runtime import interpreter

from zerolab.training.engine import fast_paths


def with_floats(value, convert=interpreter._implicit_cvt):
    if not isinstance(value, float):
        return convert(value)
    return tl.tensor(
        interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32
    )


# What the interpreter lacks: float arguments, and CUDA's own functions.
interpreter._implicit_cvt = with_floats
libdevice.rsqrt = lambda x: 1 / tl.sqrt(x)
libdevice.tanh = lambda x: 1 - 2 / (tl.exp(2 * x) + 1)


@pytest.mark.usefixtures("group")
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
def test_ligers_kernels_are_chosen_and_right(family, monkeypatch, capsys):
    monkeypatch.setattr(fast_paths, "has_gpu_kernels", lambda _: True)
    engine = Engine(family, num_key_value_heads=2, head_dim=8, num_hidden_layers=1)
    said = capsys.readouterr().out
    assert "Liger's loss, Liger's layers" in said, said
    layer = engine.module.model.layers[0]
    assert "forward" in vars(layer.mlp)
    assert "forward" in vars(layer.input_layernorm)
    assert sys.modules[type(layer).__module__].apply_rotary_pos_emb.__name__ == "fast"
    engine.assert_like_each_row_alone()

"""Quantised checkpoints give the weights that transformers' own dequantising loader gives."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import plain_model, tiny_config

from zerolab.training.errors import RunError
from zerolab.training.model.base_files import base_tensors


def quantised(folder, family, quantization, change):
    plain_model(tiny_config(family)).bfloat16().save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in list(tensors):
        tensors |= change(name, tensors.pop(name))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def assert_as_transformers_loads(folder, way):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=way, dtype=torch.bfloat16
    )
    ours = {name: tensor.read() for name, tensor in base_tensors(folder).items()}
    torch.testing.assert_close(ours, dict(theirs.state_dict()), atol=0, rtol=0)
    assert {name: tensor.shape for name, tensor in base_tensors(folder).items()} == {
        name: tensor.shape for name, tensor in ours.items()
    }


def in_fp8(name, tensor, block=16):
    if not name.endswith("_proj.weight"):
        return {name: tensor}
    scales = torch.rand([-(-size // block) for size in tensor.shape]) / 100
    return {name: (tensor * 1000).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def test_fp8_in_blocks(tmp_path):
    quantised(tmp_path, "qwen3", {"quant_method": "fp8", "weight_block_size": [16, 16]}, in_fp8)
    assert_as_transformers_loads(tmp_path, transformers.FineGrainedFP8Config(dequantize=True))


def test_fp8_whose_last_block_is_partial(tmp_path):
    blocks = {"quant_method": "fp8", "weight_block_size": [40, 40]}
    quantised(tmp_path, "qwen3", blocks, lambda name, tensor: in_fp8(name, tensor, 40))
    stored, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    expected = stored[name][80:, :40].float() * stored[f"{name}_scale_inv"][2, 0]
    assert torch.equal(base_tensors(tmp_path)[name].read()[80:, :40], expected.bfloat16())


def test_fp8_without_its_scales_is_refused(tmp_path):
    def unscaled(name, tensor):
        return {name: in_fp8(name, tensor)[name]}

    quantised(tmp_path, "qwen3", None, unscaled)
    with pytest.raises(RunError, match="has 8 bits and no scales"):
        base_tensors(tmp_path)


def test_mxfp4(tmp_path):
    def packed(name, tensor):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return {name: tensor}
        experts, inputs, outputs = tensor.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 122, blocks.shape[:-1], dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    quantised(tmp_path, "gpt_oss", {"quant_method": "mxfp4"}, packed)
    assert_as_transformers_loads(tmp_path, transformers.Mxfp4Config(dequantize=True))

"""Each test shows a library without our patch. When one fails after a pin has moved, its patch can
probably go. Those that read source are for what would take several ranks or a Ray cluster to see.
"""

import importlib
import inspect
import types

import deepspeed
import pytest
import torch
from deepspeed.ops.op_builder import AsyncIOBuilder
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from transformers import PreTrainedConfig, PreTrainedModel

from zerolab.training.patches import deepspeed_start
from zerolab.training.patches.offline_imports import import_bitsandbytes


def public(kind, word):
    return {name for name in dir(kind) if word in name and not name.startswith("_")}


def test_private_names_have_no_public_ones():
    of_the_config = {"loss_scale", "dynamic_loss_scale", "dynamic_loss_scale_args"}
    assert public(DeepSpeedEngine, "loss_scale") == of_the_config
    no_getters = {"set_attn_implementation", "get_correct_attn_implementation"}
    assert public(PreTrainedModel, "attn_implementation") == no_getters
    assert not public(PreTrainedConfig, "attn_implementation")


def test_deepspeed_start_compiles_its_shared_memory_op_unasked(monkeypatch):
    backend = importlib.import_module("deepspeed.comm.torch")
    builder = types.SimpleNamespace(NAME="deepspeed_shm_comm", load=lambda: 1 / 0)
    accelerator = types.SimpleNamespace(create_op_builder=lambda _: builder)
    monkeypatch.setattr(backend, "get_accelerator", lambda: accelerator)
    monkeypatch.setitem(vars(deepspeed.ops), "__compatible_ops__", {builder.NAME: True})
    with pytest.raises(ZeroDivisionError):
        backend.build_shm_op()
    deepspeed_start.skip_shared_memory_op()
    assert backend.build_shm_op() is None


def test_deepspeed_start_makes_an_empty_step():
    assert "self.initialize_optimizer_states()" in inspect.getsource(FP16_UnfusedOptimizer.__init__)
    assert ".step()" in inspect.getsource(FP16_UnfusedOptimizer.initialize_optimizer_states)


def test_swap_io_replaces_an_op_that_needs_libaio():
    assert "-laio" in AsyncIOBuilder().extra_ldflags()


def test_swap_restore_loads_what_deepspeed_leaves_out():
    source = inspect.getsource(DeepSpeedEngine.load_checkpoint)
    assert "if load_zero_checkpoint and not self.zero_nvme_offload_optimizer():" in source


def test_resharding_does_what_deepspeed_refuses():
    source = inspect.getsource(DeepSpeedEngine._load_zero_checkpoint)
    assert "Convert the checkpoint with ds_to_universal.py" in source


def test_lazy_tensors_have_no_public_constructor():
    assert not public(torch.Tensor, "wrapper_subclass")


def test_ligers_own_patches_cannot_be_taken_back():
    from liger_kernel.transformers import monkey_patch

    assert public(monkey_patch, "apply_liger_kernel_to_llama")
    assert not [word for word in ("revert", "remove", "undo") if public(monkey_patch, word)]


def test_datasets_settings_are_no_arguments():
    import datasets

    assert datasets.config.HF_UPDATE_DOWNLOAD_COUNTS in (True, False)
    taken = [*inspect.signature(datasets.load_dataset).parameters, *vars(datasets.DownloadConfig())]
    assert not [name for name in taken if "count" in name or "parquet" in name]


def test_attention_kernels_are_not_chosen_by_the_card():
    from transformers.integrations import sdpa_attention

    source = inspect.getsource(sdpa_attention)
    assert "def use_gqa_in_sdpa" in source
    assert "get_device_capability" not in source


def test_deepspeeds_groups_get_no_time_limit():
    backend = importlib.import_module("deepspeed.comm.torch")
    assert "timeout" not in inspect.getsource(backend.TorchBackend.new_group)


def test_a_rehearsal_has_no_public_way_to_discard_gradients():
    assert not [word for word in ("discard", "skip_step") if public(DeepSpeedEngine, word)]


def test_the_zero_3_loader_does_not_treat_weight_names_as_the_other_does():
    from transformers.integrations import deepspeed as integration

    source = inspect.getsource(integration)
    assert "model_to_load._weight_conversions = weight_mapping" in source
    assert "ds_shape" not in source


def test_bitsandbytes_repacks_for_some_cpus_whatever_type_is_asked_for():
    import_bitsandbytes()
    from bitsandbytes.nn import Linear4bit

    assert "has_avx512bf16()" in inspect.getsource(Linear4bit.__init__)
    assert not Linear4bit(64, 64).support_avx512bf16_for_cpu

"""Undoes what DeepSpeed does wrong as it starts."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import deepspeed
import torch
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from torch.distributed import distributed_c10d
from transformers import PreTrainedModel


def skip_shared_memory_op() -> None:
    """On a CPU, DeepSpeed compiles this op at every start, and fails without a compiler.

    Nothing else asks this table, whose first use takes seconds to probe every op.
    """
    vars(deepspeed.ops)["__compatible_ops__"] = {}


def lengthen_timeouts() -> None:
    """DeepSpeed gives its groups no time limit, so they get NCCL's 10 minutes. Ranks can differ by
    more in reading or writing a checkpoint."""
    vars(distributed_c10d)["default_pg_nccl_timeout"] = torch.distributed.default_pg_timeout


def sparing_loaded_layers() -> AbstractContextManager[object]:
    """Around loading. Some models read a weight's shape to initialise it though it is loaded
    already, and under ZeRO-3 it is empty by then."""
    initialize = PreTrainedModel._initialize_weights

    def unless_loaded(model: Any, module: torch.nn.Module, *args: Any) -> None:
        loaded = {getattr(p, "_is_hf_initialized", False) for p in module.parameters()}
        if loaded != {True} or list(module.buffers()):
            initialize(model, module, *args)

    return mock.patch.object(PreTrainedModel, "_initialize_weights", unless_loaded)


def forget_empty_step(engine: Any) -> None:
    """Stage 0 in 16 bits makes a step without gradients, which Adam would count."""
    if isinstance(engine.optimizer, FP16_UnfusedOptimizer):
        engine.optimizer.optimizer.state.clear()
        engine.optimizer.refresh_fp32_params()

"""Undoes what DeepSpeed does wrong as it starts."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import deepspeed
import torch
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from torch.distributed import distributed_c10d


def skip_shared_memory_op() -> None:
    """On a CPU, DeepSpeed compiles this op at every start, and fails without a compiler."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def lengthen_timeouts() -> None:
    """DeepSpeed gives its groups no time limit, so they get NCCL's 10 minutes. Ranks can differ by
    more in reading or writing a checkpoint."""
    vars(distributed_c10d)["default_pg_nccl_timeout"] = torch.distributed.default_pg_timeout


def whole_fans() -> AbstractContextManager[object]:
    """Around loading. Some models work out a layer's fan-in though its weight is loaded already,
    which under ZeRO-3 is empty by then."""
    fans = torch.nn.init._calculate_fan_in_and_fan_out

    def of_whole(weight: torch.Tensor) -> tuple[int, int]:
        return fans(torch.empty(getattr(weight, "ds_shape", weight.shape), device="meta"))

    return mock.patch.object(torch.nn.init, "_calculate_fan_in_and_fan_out", of_whole)


def forget_empty_step(engine: Any) -> None:
    """Stage 0 in 16 bits makes a step without gradients, which Adam would count."""
    if isinstance(engine.optimizer, FP16_UnfusedOptimizer):
        engine.optimizer.optimizer.state.clear()
        engine.optimizer.refresh_fp32_params()

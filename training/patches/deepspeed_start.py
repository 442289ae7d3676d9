"""Undoes two things that DeepSpeed does as it starts."""

from typing import Any

import deepspeed
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer


def skip_shared_memory_op() -> None:
    """On a CPU, DeepSpeed compiles this op at every start, and fails without a compiler."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def forget_empty_step(engine: Any) -> None:
    """Stage 0 in 16 bits makes a step without gradients, which Adam would count."""
    if isinstance(engine.optimizer, FP16_UnfusedOptimizer):
        engine.optimizer.optimizer.state.clear()
        engine.optimizer.refresh_fp32_params()

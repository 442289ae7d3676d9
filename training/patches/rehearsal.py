"""Takes back a backward pass. DeepSpeed can discard gradients only as if they had overflowed."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from zerolab.training.kernels.adam_8bit import AdamW8bit


@contextlib.contextmanager
def undone(engine: Any) -> Iterator[None]:
    """The pass inside has the memory that later ones will have. Its loss must be zero."""
    if engine.zero_optimization_stage() == 3:
        _forget_earlier_passes(engine.optimizer)
    moments = _room_for_moments(engine)
    yield
    del moments
    optimizer = engine.optimizer
    if isinstance(optimizer, DeepSpeedZeroOptimizer | DeepSpeedZeroOptimizer_Stage3):
        _skip_step(optimizer)
    optimizer.zero_grad()
    engine.zero_grad()


def _forget_earlier_passes(zero: Any) -> None:
    """A layer may read another's weight only in training, as in Gemma 3n. DeepSpeed notes that
    when it finds the weight missing, so none may be left or prefetched from a pass in eval mode."""
    if not (coordinator := zero.parameter_offload.get_param_coordinator()).is_invalid_trace():
        coordinator._invalidate_trace()
    zero.empty_partition_cache()


def _room_for_moments(engine: Any) -> torch.Tensor | None:
    """Adam makes its two moments at its first step."""
    types = {torch.optim.Adam: torch.float32, AdamW8bit: torch.uint8}
    dtype = next((types[kind] for kind in types if isinstance(engine.basic_optimizer, kind)), None)
    if not dtype or engine.basic_optimizer.state or engine.zero_use_cpu_optimizer():
        return None
    trained = (p for p in engine.module.parameters() if p.requires_grad)
    count = sum(getattr(p, "ds_numel", p.numel()) for p in trained)
    ranks = torch.distributed.get_world_size() if engine.zero_optimization_stage() else 1
    return torch.empty(2, count // ranks, dtype=dtype, device=engine.device)


def _skip_step(optimizer: Any) -> None:
    def overflow(*_: object, **__: object) -> None:
        optimizer.overflow = True

    replaced: dict[str, Any] = {
        "check_grad_overflow": True,
        "check_overflow": overflow,
        "_overflow_check_and_loss_scale_update": overflow,
        "_update_scale": lambda _: None,
    }
    with mock.patch.multiple(optimizer, create=True, **replaced):
        optimizer.step()
    optimizer.overflow = False

"""Tries a fast path against the plain one, and has all ranks come to the same verdict."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# Of the difference's norm to the plain result's. A wrong path is off by far more.
_TOLERANCE = {2: 0.05, 4: 1e-3}


class UnfitError(Exception):
    """A fast path would not give the plain one's results."""


def note(text: str) -> None:
    if torch.distributed.get_rank() == 0:
        print(f"note: {text}", flush=True)


def passes_on_all_ranks(check: Callable[[], object], otherwise: str) -> bool:
    """Every rank must call this. `otherwise` says what the run does if any rank's check raises."""
    cause = None
    try:
        check()
    except Exception as error:  # compilers, drivers and models' own code raise all kinds
        line = str(error).strip().partition("\n")[0][:300]
        cause = line if isinstance(error, UnfitError) else f"{type(error).__name__}: {line}"
    causes: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(causes, cause)
    if failed := [rank for rank, each in enumerate(causes) if each]:
        where = f" (on rank {failed[0]})" if len(failed) < len(causes) else ""
        note(f"{otherwise}: {causes[failed[0]]}{where}")
    return not failed


def is_close(fast: torch.Tensor, plain: torch.Tensor, dtype: torch.dtype) -> bool:
    if fast.shape != plain.shape:
        return False
    error = (fast.float() - plain.float()).norm()
    return bool(error <= _TOLERANCE[dtype.itemsize] * plain.float().norm())


def agree(
    fast: Callable[..., Any], plain: Callable[..., Any], inputs: Sequence[torch.Tensor]
) -> bool:
    """In their results and in the gradients of all `inputs`."""

    def outcome(function: Callable[..., Any]) -> list[torch.Tensor]:
        leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
        # Copied again, since some kernels write over what they are given.
        result = function(*(leaf.clone() for leaf in leaves))
        parts = result if isinstance(result, tuple) else (result,)
        flat = torch.cat([part.flatten() for part in parts])
        outer = torch.arange(len(flat), device=flat.device).cos().to(flat.dtype)
        return [flat.detach(), *torch.autograd.grad(flat, leaves, outer)]

    pairs = zip(outcome(fast), outcome(plain), strict=True)
    return all(is_close(ours, theirs, inputs[0].dtype) for ours, theirs in pairs)

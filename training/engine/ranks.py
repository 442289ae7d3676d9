"""Rank 0 reads the shared files for all ranks, since NFS may show the others an older listing."""

from typing import TypeVar

import torch

_Value = TypeVar("_Value")


def is_first() -> bool:
    return torch.distributed.get_rank() == 0


def from_first(value: _Value) -> _Value:
    """Every rank must call this."""
    torch.distributed.broadcast_object_list(shared := [value])
    return shared[0]

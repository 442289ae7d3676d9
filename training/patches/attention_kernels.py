"""Keeps attention on the kernels whose memory grows only with the number of tokens."""

import torch
from transformers.integrations import sdpa_attention

_takes_grouped_heads = sdpa_attention.use_gqa_in_sdpa


def has_flash(capability: tuple[int, int], dtype: torch.dtype) -> bool:
    return capability >= (8, 0) and dtype.itemsize == 2


def repeat_heads(always: bool) -> None:
    """transformers hands grouped keys and values to torch as they are. Only the flash kernel takes
    those, and without it torch keeps every score in fp32."""
    sdpa_attention.use_gqa_in_sdpa = (lambda *_: False) if always else _takes_grouped_heads


def choose(device: torch.device, dtype: torch.dtype) -> None:
    repeat_heads(not has_flash(torch.cuda.get_device_capability(device), dtype))
    # Hopper prefers cuDNN's kernel, which builds a plan for every new length.
    torch.backends.cuda.enable_cudnn_sdp(False)

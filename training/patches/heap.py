"""glibc's heap, which holds CPU tensors of under 32 MiB. torch has no setting for it."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def return_freed_memory() -> None:
    """Under ZeRO-3, the blocks that loading has freed add up to most of a model."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def map_large_blocks() -> None:
    """Gives each block of 2 MiB or more pages of its own, which are returned as it is freed.

    On the heap, a freed tensor's block is too small for the next one of its size, which must be
    aligned within it. Such holes have come to over half of a pass's activations. Mapping
    costs about a tenth of a step's time.
    """
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, 2 * 2**20)
        set_option(_M_TRIM_THRESHOLD, 64 * 2**20)  # which no longer follows the other by itself

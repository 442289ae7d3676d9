"""On a CPU with AVX512-BF16, importing bitsandbytes fetches a kernel from the hub and loads it.

There its 4-bit layers also repack themselves for inference in bf16, whatever type was asked for,
and fail unless their width is a multiple of 64.
"""

import logging
from unittest import mock


def import_bitsandbytes() -> None:
    """Before PEFT or transformers does. Every CPU then computes alike."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with mock.patch("kernels.get_kernel", side_effect=ImportError):
        import bitsandbytes

    bitsandbytes.nn.modules.has_avx512bf16 = lambda: False

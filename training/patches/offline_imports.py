"""On a CPU with AVX512-BF16, importing bitsandbytes fetches a kernel from the hub and loads it."""

import logging
from unittest import mock


def import_bitsandbytes() -> None:
    """Before PEFT or transformers does. That kernel is only for inference."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with mock.patch("kernels.get_kernel", side_effect=ImportError):
        import bitsandbytes  # noqa: F401

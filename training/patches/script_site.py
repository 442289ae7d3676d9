"""Becomes the `sitecustomize` of a script's processes on CPUs.

There DeepSpeed compiles an op whenever it starts. Pods have no compiler, and the op would not
work between pods.
"""

from typing import Any

import wrapt


def _without_shared_memory_op(deepspeed: Any) -> None:
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


wrapt.register_post_import_hook(_without_shared_memory_op, "deepspeed")

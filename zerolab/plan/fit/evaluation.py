"""The memory that `zerolab eval` takes. It holds one model at a time."""

import math

from zerolab.lab.run_schema import Precision
from zerolab.models.shapes import Shape
from zerolab.plan.memory import Setting
from zerolab.plan.memory.serving import PROCESS_BYTES
from zerolab.plan.memory.states import FP32_BYTES, scales_bytes, stored
from zerolab.training.contract.evaluation import ANSWERED_AT_ONCE
from zerolab.training.contract.jobs import Train

_MARGIN = 1.15


def evaluation_bytes(shape: Shape, run: Train, precision: Precision) -> int:
    length = run.sequence_length
    setting = Setting(
        ranks=1,
        stage=0,
        micro_batch=1,
        sequence_length=length,
        precision=precision,
        quantization=run.quantization,
    )
    width = setting.width_bytes
    weights = width * stored(shape, setting).parameters + scales_bytes(shape, setting)
    # A row's loss takes its logits, and two copies in fp32.
    scoring = length * shape.vocabulary * (width + 2 * FP32_BYTES)
    cached = 2 * shape.layers * shape.kv_heads * shape.head_dim
    answering = ANSWERED_AT_ONCE * length * width * (cached + 3 * shape.mlp_size)
    return math.ceil((weights + max(scoring, answering)) * _MARGIN) + PROCESS_BYTES

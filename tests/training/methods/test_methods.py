"""The engine trains on whatever a method gives it."""

from typing import get_args

import pytest
import torch
from one_rank import ROWS, Engine, group  # noqa: F401

from zerolab.training.contract.settings import MethodName
from zerolab.training.engine.stepping import Stepper
from zerolab.training.methods import METHODS


class Stepping(Engine):
    """With what `Stepper` needs of DeepSpeed. It leaves the gradients for the test to see."""

    optimizer = basic_optimizer = None

    def train_micro_batch_size_per_gpu(self):
        return 1

    def get_lr(self):
        return [0.0]

    def backward(self, loss, scale_wrt_gas):
        loss.backward()

    def do_nothing(self, *_):
        return None

    step = was_step_applied = do_nothing
    set_gradient_accumulation_boundary = _get_optimizer_loss_scale = do_nothing


class HalfPerRow:
    def divisor(self, rows):
        return len(rows)

    def sums(self, cross_entropy):
        whole = cross_entropy()
        return {"whole": whole, "loss": whole / 2}


def test_every_name_has_a_method():
    assert set(METHODS) == set(get_args(MethodName))


@pytest.mark.usefixtures("group")
def test_a_methods_loss_is_trained_on_and_its_metrics_are_averaged():
    engine = Stepping("llama")
    total, gradients = engine.expected
    engine.zero_grad()
    stepper = Stepper(engine, HalfPerRow(), 24, engine.objective.packs)
    [batch] = stepper.rank_batches([ROWS])
    result = stepper.step(batch)
    assert len(batch.micro_batches) > 1
    assert result.loss == pytest.approx(total / 2 / len(ROWS), rel=1e-5)
    assert result.metrics == pytest.approx({"whole": total / len(ROWS)}, rel=1e-5)
    found = {name: p.grad * 2 * len(ROWS) for name, p in engine.named_parameters()}
    torch.testing.assert_close(found, gradients, atol=2e-4, rtol=1e-3)

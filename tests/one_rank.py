"""Tiny models of many architectures, behind what `fast_paths` needs of a DeepSpeed engine."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from zerolab.training.contract.jobs import Train
from zerolab.training.data.token_files import Row
from zerolab.training.engine import fast_paths
from zerolab.training.engine.batching import lay_out

_SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
_chance = np.random.default_rng(0)
ROWS = [Row(_chance.integers(2, 64, n), _chance.random(n) < 0.7) for n in (9, 1, 24, 2, 17)]


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        meeting = f"file://{tmp_path_factory.mktemp('group')}/meeting"
        torch.distributed.init_process_group("gloo", meeting, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


class Engine(torch.nn.Module):
    device = torch.device("cpu")

    def __init__(self, family, **config):
        super().__init__()
        torch.manual_seed(0)
        shape = AutoConfig.for_model(family, **_SIZES | {"initializer_range": 0.1} | config)
        self.module = AutoModelForCausalLM.from_config(shape)
        self.expected = self.outcome(lambda: sum(map(self.loss_alone, ROWS)))
        run = Train.model_construct(sequence_length=24)
        self.objective = fast_paths.choose(self, run)

    def zero_optimization_stage(self):
        return 0

    def forward(self, *given, **named):
        return self.module(*given, **named)

    def loss_alone(self, row):
        ids = torch.tensor(row.ids)
        logits = self.module(input_ids=ids[None], use_cache=False).logits[0, :-1]
        losses = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
        return losses[row.learned[1:]].sum()

    def outcome(self, loss):
        self.eval().zero_grad()
        (total := loss()).backward()
        return total.item(), {n: p.grad for n, p in self.named_parameters() if p.grad is not None}

    def assert_like_each_row_alone(self):
        loss, gradients = self.outcome(lambda: self(lay_out(ROWS, self.objective.packs), scale=8.0))
        assert loss == pytest.approx(self.expected[0], rel=1e-5)
        torch.testing.assert_close(gradients, self.expected[1], atol=2e-4, rtol=1e-3)

"""Each of transformers' causal language models trains a step and exports, or is refused."""

import re

import pytest
import torch
from architectures import (
    assert_trained_and_whole,
    fast_paths_of,
    plan_runs,
    without_lora,
    write_base,
)
from tiny_models import CAUSAL_TYPES
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from zerolab.lab.problems import InvalidLabError
from zerolab.training.contract.spec import Contract

# Plain transformers takes a step with these types, and yet learns nothing of use from it.
CAUSES = "is an encoder-decoder model|reads text in both directions"
# BLT cuts its bytes into patches by their entropy, so its memory depends on its weights.
CAUSES += "|cannot be known: a pass of text through this blt model"
# xLSTM has no bf16 pass without its kernels, in plain transformers either.
CAUSES += "|this xlstm model fails: expected m1 and m2 to have the same dtype"
# ProphetNet fails on rows as long as its config allows, in plain transformers too.
CAUSES += "|this prophetnet model fails: The size of tensor"


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    env = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (env | {"DS_ACCELERATOR": "cpu"}).items():
            patch.setenv(name, value)
        from zerolab.training.data.preparation import prepare
        from zerolab.training.engine import loop

        def train(folder):
            contract, base = Contract.read(folder), folder.with_name("base")
            loop.train(contract, base, prepare(contract, base))

        meeting = f"file://{tmp_path_factory.mktemp('group')}/meeting"
        torch.distributed.init_process_group("gloo", meeting, rank=0, world_size=1)
        yield train
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("family", [*CAUSAL_TYPES, "qwen3_vl", "qwen3_vl_moe", "mistral3"])
def test_it_trains_and_exports_or_is_refused(family, train, tmp_path, capsys, record_property):
    unset_hf_deepspeed_config()  # which the traceback of an earlier failure may hold
    plain_failure = write_base(tmp_path, family)
    try:
        shape, folders = plan_runs(tmp_path, workers=1)
    except InvalidLabError as error:
        [problem] = error.problems
        assert plain_failure or re.search(CAUSES, problem.message), problem
        record_property("refused", problem.message)
        return
    assert not plain_failure
    for folder in folders:
        train(folder)
    used = set(re.findall("fast paths: (.*)", without_lora(capsys.readouterr().out)))
    assert_trained_and_whole(tmp_path)
    assert used == {fast_paths_of(shape)}

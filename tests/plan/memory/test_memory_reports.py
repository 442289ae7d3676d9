"""Runs that people have reported as trained or killed. docs/internals/memory.md lists the misses.

Where a report leaves it open, a run has checkpointing, and DeepSpeed's defaults.
"""

import pytest
from memory_data import LLAMA_7B, LLAMA_13B, LLAMA_70B, decoder
from traced import profile_of

from zerolab.lab.cards import CARDS
from zerolab.lab.units import GIB
from zerolab.models.families import family_shape
from zerolab.plan.memory import Setting, estimate

# Baichuan 2 and the first Qwen come with code of their own. These have the same matrices.
BAICHUAN_13B = decoder(5120, 40, 40, 40, 13696, 125696)
QWEN_7B = decoder(4096, 32, 32, 32, 11008, 151936, "qwen2")
QWEN_72B = decoder(8192, 80, 64, 64, 24576, 152064, "qwen2")
QWEN_32B = decoder(5120, 64, 40, 8, 27648, 152064, "qwen2")
LLAMA_33B = decoder(6656, 60, 52, 52, 17920, 32000)
DOLLY_7B = decoder(4096, 32, 32, 32, 16384, 50280, "gpt_neox")
GPT2_XL = {"model_type": "gpt2", "n_embd": 1600, "n_layer": 48, "n_head": 25}
# DeepSpeed's documents give only the number of parameters.
SOME_10B = decoder(4096, 48, 32, 32, 11008, 32000)
SOME_40B = decoder(8192, 50, 64, 64, 21504, 32000)
GPT_J = {"model_type": "gptj"}


def run(config, card, ranks, stage, offload="none", batch=(1, 512), **more):
    setting = Setting(
        ranks=ranks,
        stage=stage,
        offload=offload,
        micro_batch=batch[0],
        sequence_length=batch[1],
        checkpointing=True,
        card_bytes=CARDS[card].memory_bytes,
        optimizer="deepspeed",
        **more,
    )
    return estimate(family_shape(config) or profile_of(config).shape, setting)


@pytest.mark.parametrize(
    ("fits", "config", "card", "how"),
    [
        (False, BAICHUAN_13B, "a100-80gb", (4, 2, "none", (1, 1536))),
        (True, BAICHUAN_13B, "a100-80gb", (8, 2, "none", (1, 1536))),
        (True, BAICHUAN_13B, "a100-80gb", (4, 3, "none", (1, 1536))),
        (True, LLAMA_33B, "a100-40gb", (8, 3, "all", (1, 2048))),
        *((True, QWEN_7B, "a100-80gb", (2, 3, "none", (1, n))) for n in (256, 512, 1024)),
        (True, DOLLY_7B, "a10", (4, 3, "optimizer", (3, 1024))),
        (True, LLAMA_13B, "v100-32gb", (1, 2, "optimizer")),
        (True, SOME_40B, "v100-32gb", (1, 3, "all")),
        (True, SOME_10B, "v100-32gb", (32, 2)),
        (False, GPT2_XL, "v100-32gb", (8, 0)),
        (True, GPT2_XL, "v100-32gb", (8, 1)),
        (True, LLAMA_7B, "a10", (16, 3, "all", (16, 512))),
        (True, LLAMA_13B, "a10", (16, 3, "all", (16, 512))),
        (True, LLAMA_70B, "a10", (32, 3, "all", (8, 512))),
    ],
)
def test_a_card_holds_a_run_if_it_did(fits, config, card, how):
    assert (run(config, card, *how).gpu_required_bytes <= CARDS[card].memory_bytes) == fits


@pytest.mark.parametrize(
    ("fits", "config", "how", "ranks_on_node", "ram_gib"),
    [
        (False, LLAMA_33B, ("a100-40gb", 8, 3, "all"), 8, 600),
        (False, QWEN_32B, ("h100-nvl", 1, 3, "all"), 1, 744),
        (False, QWEN_32B, ("h100-nvl", 1, 3, "optimizer"), 1, 744),
        (False, GPT_J, ("a100-40gb", 1, 2, "optimizer"), 1, 126),
        (True, LLAMA_7B, ("a10", 16, 3, "all"), 1, 64),
        (True, LLAMA_70B, ("a10", 32, 3, "all"), 8, 595),
    ],
)
def test_a_node_holds_a_run_if_it_did(fits, config, how, ranks_on_node, ram_gib):
    assert (run(config, *how).pod_memory_bytes(ranks_on_node) <= ram_gib * GIB) == fits


def test_llama_33b_trains_in_the_750_to_800_gb_that_it_was_seen_to_use():
    assert 750e9 < 8 * run(LLAMA_33B, "a100-40gb", 8, 3, "all").host_bytes_per_rank < 800e9


@pytest.mark.parametrize(
    ("length", "seen_gib"), [(256, 20.1), (1024, 21.5), (4096, 29.7), (8192, 36.6)]
)
def test_qwen_7b_with_lora_needs_about_what_was_seen(length, seen_gib):
    result = run(QWEN_7B, "a100-80gb", 1, 0, batch=(1, length), lora_rank=64)
    assert result.gpu_required_bytes / GIB == pytest.approx(seen_gib, rel=0.1)


def test_qwen_72b_with_lora_does_not_fit_unsharded():
    result = run(QWEN_72B, "a100-80gb", 4, 2, lora_rank=64)
    assert result.gpu_required_bytes > CARDS["a100-80gb"].memory_bytes

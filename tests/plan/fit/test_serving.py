import json

import pytest
from labs import ROOT, TINYLLAMA, example, plan_of

from zerolab import versions
from zerolab.errors import ZerolabError
from zerolab.jobs.backends.cluster.job_pods import Setting
from zerolab.jobs.backends.cluster.plain_job import plain_job
from zerolab.jobs.backends.local.backend import LocalBackend
from zerolab.jobs.exports import Export, find_export
from zerolab.jobs.server_plans import Asked, plan_on_lab
from zerolab.lab.units import GIB
from zerolab.models.model import Model
from zerolab.plan import published
from zerolab.plan.cluster.resources import GPU
from zerolab.plan.fit.reservation import Wish
from zerolab.plan.fit.serving import Device, plan_server
from zerolab.plan.memory.serving import Weights
from zerolab.plan.run_file import Limits
from zerolab.training.contract.records import Submission
from zerolab.training.contract.serving import Serving
from zerolab.training.serve.vllm_engine.process import arguments

CONFIG = json.loads((ROOT / "stacks/four-gpus.lock.json").read_text())["models"][TINYLLAMA][
    "config"
]
EIGHT_B = {
    **CONFIG,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}


SEVENTY_B = {**EIGHT_B, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
SEVENTY_B |= {"num_attention_heads": 64}


def on_a_card(config, gib, context=None, cards=1, bits=None, **asked):
    card = Device("on the card", int(gib * GIB), True, tuple(range(1, cards + 1)))
    settings = Serving(precision="bf16", **asked)
    return plan_server(Model("folder", None, config), Weights(bits), settings, context, card)


def test_the_cache_is_what_a_full_batch_can_use():
    plan = on_a_card(CONFIG, 24)
    assert (plan.settings.context, plan.settings.cache_tokens, plan.notes) == (2048, 16 * 2048, [])
    # Keys and values of 22 layers with 4 heads of 64, in two bytes each.
    assert plan.needs.cache_bytes == (16 * 2048 + 64) * 2 * 22 * 4 * 64 * 2


def test_the_cache_shrinks_to_what_the_weights_leave():
    plan = on_a_card(EIGHT_B, 23.6)
    assert 4096 <= plan.settings.cache_tokens < 16 * 4096
    assert 22.6 * GIB < plan.needs.total_bytes <= 23.6 * GIB and "max_tokens" in plan.notes[0]


def test_a_context_that_does_not_fit_is_refused_with_one_that_does():
    with pytest.raises(ZerolabError, match=r"weights 15\.0 GiB.* 23\.6 GiB") as refused:
        on_a_card(EIGHT_B, 23.6, 131072)
    offered = int(refused.value.fix.removeprefix("use --context ").split()[0])
    assert on_a_card(EIGHT_B, 23.6, offered).settings.context == offered


@pytest.mark.parametrize(
    ("config", "context", "words"), [(EIGHT_B, None, "larger card"), (CONFIG, 4096, "at most 2048")]
)
def test_weights_or_a_context_past_all_limits_are_refused(config, context, words):
    with pytest.raises(ZerolabError, match=words):
        on_a_card(config, 12, context)


@pytest.mark.parametrize(
    ("gib", "options", "cards", "split"),
    [
        (79.1, {}, 2, 2),
        (79.1, {"bits": 4}, 1, 1),
        (47.4, {"quantization": "fp8"}, 2, 2),
        (60, {}, 3, 1),  # 64 heads do not divide by three, so the layers are divided
        (47.4, {}, 4, 4),
    ],
)
def test_seventy_billion_parameters_take_the_fewest_cards(gib, options, cards, split):
    plan = on_a_card(SEVENTY_B, gib, cards=8, engine="vllm", **options)
    assert (plan.cards, plan.settings.tensor_parallel) == (cards, split)
    assert plan.needs.total_bytes <= 0.9 * gib * GIB
    given = arguments(plan.settings, cards, {"tool-call-parser": None})
    assert f"--pipeline-parallel-size={cards // split}" in given


def test_a_refusal_gives_the_ways_out():
    with pytest.raises(ZerolabError, match=r"weights 65\.7 GiB.* on each of 2 cards") as refused:
        on_a_card(SEVENTY_B, 47.4, cards=2, engine="vllm")
    assert refused.value.fix == (
        "use --quantization fp8, a copy of the model in 4 bits (AWQ or GPTQ), 4 such cards of one "
        "node or a larger card, with --node"
    )


@pytest.fixture
def limits(tmp_path):
    lab = plan_of(tmp_path, example() | {"queue": {"time_limit": "8h"}})
    return Limits.parse(published.config_maps(lab)[published.LIMITS_MAP][published.LIMITS_FILE])


def planned(limits, config=CONFIG, wish=None, **export):
    export = Export("chat", Model("folder", None, config), "/shared/model", **export)
    return plan_on_lab(limits, "admin", export, Asked(Serving()), wish or Wish())


def test_a_server_on_gpus_is_a_plain_job_with_vllms_image(limits):
    contract, plan = planned(limits)
    assert (plan.cards, plan.settings.precision, plan.notes) == (1, "bf16", [])
    submission = Submission(id="1", folder="/shared/runs/a/1", data_path="", model_path=None)
    job = plain_job(contract.with_run(submission=submission), Setting(limits.runtime, "default"))
    assert (job["kind"], job["metadata"]["name"]) == ("Job", "chat-server-1")
    assert (job["spec"]["activeDeadlineSeconds"], job["spec"]["suspend"]) == (8 * 3600, True)
    [container] = job["spec"]["template"]["spec"]["containers"]
    assert (container["image"], container["resources"]["limits"][GPU]) == (versions.VLLM_IMAGE, "1")
    assert "PATH" not in [variable["name"] for variable in container["env"]]
    with pytest.raises(ZerolabError, match="--node: gpu-9 is not a node"):
        planned(limits, wish=Wish(node="gpu-9"))


def test_a_model_larger_than_a_card_gets_two_of_one_node(limits):
    contract, _ = planned(limits, {**EIGHT_B, "num_hidden_layers": 64})
    assert [(group.pods, group.ranks_per_pod) for group in contract.run.pods.groups] == [(1, 2)]


def test_an_adapter_that_vllm_cannot_load_goes_to_the_other_engine_with_a_note(limits):
    contract, plan = planned(limits, adapter_path="/a", adapters={"chat": {"r": 8, "use_dora": 1}})
    assert (plan.settings.engine, contract.run.image) == ("transformers", None)
    assert "is DoRA" in plan.notes[0]


@pytest.mark.parametrize(
    ("stored", "bits"),
    [
        ({"quant_method": "awq", "bits": 4}, 4),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"a": {"weights": {"num_bits": 4}}},
            },
            4,
        ),
        ({"quant_method": "fp8"}, 8),
    ],
)
def test_a_model_that_is_quantised_for_inference_is_sized_by_its_bits(
    tmp_path, limits, stored, bits
):
    (tmp_path / "config.json").write_text(json.dumps({**EIGHT_B, "quantization_config": stored}))
    export = find_export(LocalBackend(tmp_path), str(tmp_path))
    _, plan = plan_on_lab(limits, "admin", export, Asked(Serving()), Wish())
    assert plan.needs.weights_bytes == pytest.approx(2.1e9 + 6.98e9 * (bits + 0.5) / 8, rel=0.01)

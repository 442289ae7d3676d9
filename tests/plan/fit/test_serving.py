import json

import pytest
from labs import ROOT, TINYLLAMA, example, plan_of

from zerolab.errors import ZerolabError
from zerolab.jobs.backends.cluster.rayjob import ray_job
from zerolab.jobs.exports import Export
from zerolab.jobs.servers import plan_on_lab
from zerolab.lab.units import GIB
from zerolab.models.model import Model
from zerolab.plan import published
from zerolab.plan.fit.reservation import Wish
from zerolab.plan.fit.serving import Device, plan_server
from zerolab.plan.run.pods import job_total
from zerolab.plan.run_file import Limits
from zerolab.training.contract.records import Submission
from zerolab.training.contract.serving import Serving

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


def on_a_card(config, gib, context=None):
    card = Device("on the card", int(gib * GIB), gpu=True)
    return plan_server(Model("folder", None, config), Serving(precision="bf16"), context, card)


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
    offered = int(refused.value.fix.removeprefix("use --context "))
    assert on_a_card(EIGHT_B, 23.6, offered).settings.context == offered


@pytest.mark.parametrize(
    ("config", "context", "words"), [(EIGHT_B, None, "larger card"), (CONFIG, 4096, "at most 2048")]
)
def test_weights_or_a_context_past_all_limits_are_refused(config, context, words):
    with pytest.raises(ZerolabError, match=words):
        on_a_card(config, 12, context)


def test_a_server_on_the_lab_takes_one_gpu_through_the_queue(tmp_path):
    lab = plan_of(tmp_path, example() | {"queue": {"time_limit": "8h"}})
    limits = Limits.parse(published.config_maps(lab)[published.LIMITS_MAP][published.LIMITS_FILE])
    export = Export("chat", Model("folder", None, CONFIG), "/shared/model")
    contract, plan = plan_on_lab(limits, "admin", export, Serving(), None, Wish())
    assert (job_total(contract.run.pods, gpu=True).gpus, plan.settings.precision, plan.notes) == (
        1,
        "bf16",
        [],
    )
    submission = Submission(id="1", folder="/shared/runs/a/1", data_path="", model_path=None)
    job = ray_job(contract.with_run(submission=submission), limits.runtime, "default")
    assert job["metadata"]["name"] == "chat-server-1"
    assert job["spec"]["activeDeadlineSeconds"] == 8 * 3600
    with pytest.raises(ZerolabError, match="--node: gpu-9 is not a node"):
        plan_on_lab(limits, "admin", export, Serving(), None, Wish(node="gpu-9"))

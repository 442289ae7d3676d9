import json
import re
from dataclasses import astuple

import pytest
from hypothesis import given
from hypothesis import strategies as st
from labs import TINYLLAMA, edited, example, plan_of, problems_of

from zerolab.lab.schema import Lab
from zerolab.lab.units import GIB
from zerolab.models.model import Model
from zerolab.plan.cluster.resources import BESIDE_WORKERS, FILES, Resources
from zerolab.plan.planner import plan_lab
from zerolab.plan.published import config_maps
from zerolab.plan.run.pods import worker_pod

RUN = "optimization-run"


def fits(small, large):
    return all(a <= b for a, b in zip(astuple(small), astuple(large), strict=True))


def planned(lab):
    parsed = Lab.model_validate(lab)
    return plan_lab(parsed, dict.fromkeys(parsed.runs, Model("hub")))


def test_the_example_fills_its_four_gpus(tmp_path):
    plan = plan_of(tmp_path, example())
    run = plan.runs[RUN]
    assert plan.quota == Resources(16_000, 64 * GIB, 4, 10)
    assert (run.batch.workers, run.batch.global_batch, run.zero.stage) == (4, 64, 2)
    assert [(group.pods, group.ranks_per_pod) for group in run.contract.run.pods.groups] == [(2, 2)]
    assert (plan.planned.gpus, plan.planned.pods) == (4, 5)
    assert fits(plan.planned, plan.quota)


@pytest.mark.parametrize(
    ("run", "fix"),
    [
        ({"global_batch": 50}, "use 48, 52 or workers: 2"),
        ({"global_batch": 3}, "use 4 or workers: 3"),
        ({"global_batch": 64, "micro_batch": 5}, "use 60, 80 or micro_batch: 4"),
        ({"global_batch": 50, "micro_batch": 4}, "use 48 or 64"),
    ],
)
def test_a_batch_that_does_not_divide_gets_the_nearest_ways_out(tmp_path, run, fix):
    [problem] = problems_of(tmp_path, example(**run))
    assert (problem.path, problem.fix) == (f"runs.{RUN}.global_batch", fix)


def test_two_runs_on_half_of_the_gpus_fit_together(tmp_path):
    plan = plan_of(tmp_path, example(workers=2))
    assert fits(plan.runs[RUN].total * 2 + FILES, plan.quota)


def test_a_vm_depends_on_its_own_entry_alone(tmp_path):
    before = plan_of(tmp_path, example()).nodes
    lab = example(workers=1, global_batch=7, lora=True)
    lab["nodes"]["gpu-3"] = {
        "host": "pve3",
        "address": "192.0.2.13",
        "gpus": {"model": "t4", "pci": "01:00.0"},
    }
    after = plan_of(tmp_path, lab).nodes
    assert {name: after[name] for name in before} == before


def test_editing_a_run_changes_one_config_map(tmp_path):
    before = config_maps(plan_of(tmp_path, example()))
    after = config_maps(plan_of(tmp_path, example(workers=2, zero={"stage": 3}, precision="fp32")))
    assert [name for name in after if before[name] != after[name]] == [f"run-{RUN}"]


def test_pods_of_unlike_sizes_are_pinned_to_their_nodes(tmp_path):
    groups = (
        plan_of(tmp_path, example(workers=3, global_batch=6)).runs[RUN].contract.run.pods.groups
    )
    assert [(group.ranks_per_pod, group.nodes) for group in groups] == [
        (2, ("gpu-1",)),
        (1, ("gpu-2",)),
    ]


def test_the_oldest_card_decides_the_precision(tmp_path):
    lab = example()
    lab["nodes"]["gpu-2"]["gpus"]["model"] = "v100-32gb"
    config = plan_of(tmp_path, lab).runs[RUN].contract.ds_config
    assert (config["fp16"], config["bf16"]) == ({"enabled": True}, {"enabled": False})


def test_a_preset_is_the_same_as_its_zero_setting(tmp_path):
    preset = plan_of(
        tmp_path, example(deepspeed_config="zero_stage3_offload_all.json", micro_batch=1)
    ).runs[RUN]
    keys = example(zero={"offload": "all"}, micro_batch=1)
    own = plan_of(tmp_path, keys).runs[RUN]
    assert (preset.zero.stage, preset.zero.offload) == (own.zero.stage, own.zero.offload)
    assert preset.contract.ds_config == own.case.config(preset.zero, own.batch)
    block = preset.contract.ds_config["zero_optimization"]
    assert block["stage3_prefetch_bucket_size"] == 3_774_873  # 0.9 x 2048^2, whole
    assert "auto" not in json.dumps(preset.contract.ds_config)


def test_a_cluster_that_exists_is_planned_without_nodes_but_not_deployed(tmp_path):
    plan = plan_of(
        tmp_path,
        {
            "kubeconfig": "absent",
            "runs": {"a": {"model": TINYLLAMA, "data": "d.txt", "workers": 2}},
        },
    )
    assert plan.runs["a"].batch.workers == 2
    assert {blocker.path for blocker in plan.findings.blockers} == {"quota", "storage.nfs"}


@pytest.mark.parametrize(
    ("key", "value", "path", "words"),
    [
        ("ssh", {}, "ssh", "from proxmox already"),
        ("network", None, "network", "subnet"),
        ("quota", {"gpus": 5}, "quota.gpus", "5 is more than the 4"),
        ("quota", {"memory": "1Ti"}, "quota.memory", "use 64Gi"),
        ("quota", {"memory": "4Gi"}, "quota.memory", "holds no run"),
        ("quota", {"memory": "10Gi"}, f"runs.{RUN}", "set quota.memory: 31Gi"),
        ("quota", {"pods": 4}, f"runs.{RUN}", "quota.pods: 5"),
        ("storage", {"nfs": "nas:/a", "size": "1Ti"}, "storage.size", "its own size"),
        ("nodes.cp-1.role", "worker", "nodes", "no control plane"),
        ("nodes.gpu-1.role", "control-plane", "nodes.gpu-1.role", "a lab has one"),
        ("nodes.gpu-2.address", "192.0.2.11", "nodes.gpu-2.address", "taken by nodes.gpu-1"),
        ("nodes.gpu-2.address", "192.0.3.11", "nodes.gpu-2.address", "outside network.cidr"),
        ("nodes.gpu-2.address", None, "nodes.gpu-2.address", "is missing"),
        ("nodes.gpu-2.gpus.pci", ["01:00", "0000:01:00.0"], "nodes.gpu-2.gpus.pci", "twice"),
        ("nodes.gpu-2.gpus.model", "A100", "nodes.gpu-2.gpus.model", "a100-40gb or a100-80gb"),
        ("nodes.gpu-2.memory", "8Gi", f"runs.{RUN}", "set nodes.gpu-2.memory: 12Gi"),
        ("nodes.cp-1.cores", 1, "nodes.cp-1.cores", "at least 2"),
        (f"runs.{RUN}.workers", 8, f"runs.{RUN}.workers", "the quota has 4"),
        (f"runs.{RUN}.gpus_per_pod", 4, f"runs.{RUN}.gpus_per_pod", "cannot hold"),
        (f"runs.{RUN}.memory_per_worker", "16Gi", f"runs.{RUN}.memory_per_worker", "use 13952Mi"),
        (f"runs.{RUN}.sequence_length", 4096, f"runs.{RUN}.sequence_length", "at most 2048"),
        (
            f"runs.{RUN}.zero",
            {"stage": 2, "offload": "all"},
            f"runs.{RUN}.zero.offload",
            "stage: 3",
        ),
        (f"runs.{RUN}.deepspeed_config", "zero3", f"runs.{RUN}.deepspeed_config", "zero_stage3?"),
        (f"runs.{RUN}.data", "rows.pdf", f"runs.{RUN}.data", ".jsonl"),
    ],
)
def test_what_cannot_run_is_refused(tmp_path, key, value, path, words):
    [problem] = problems_of(tmp_path, edited(example(), {key: value}))
    assert problem.path == path
    assert words in str(problem)


@pytest.mark.parametrize(
    ("changes", "workers"),
    [
        ({"quota": {"memory": "10Gi"}}, 2),
        ({"quota": {"memory": "11Gi"}, f"runs.{RUN}.global_batch": 12}, 3),
        ({"quota": {"pods": 4}}, 2),
    ],
)
def test_a_run_without_room_is_offered_the_most_workers_that_have_it(tmp_path, changes, workers):
    small = {**changes, f"runs.{RUN}.check_memory": False}  # the pods alone decide
    [problem] = problems_of(tmp_path, edited(example(), small))
    assert problem.fix.endswith(f", or set runs.{RUN}.workers: {workers}")
    plan = plan_of(tmp_path, edited(example(workers=workers), small))
    assert plan.runs[RUN].batch.workers == workers
    assert problems_of(tmp_path, edited(example(workers=workers + 1), small))


def test_a_sandbox_with_one_node_named_is_offered_nodes_that_pass(tmp_path):
    [problem] = problems_of(tmp_path, {"sandbox": {}, "nodes": {"cp-1": {"cores": 3}}})
    nodes = json.loads(problem.fix.partition("start from ")[2])
    assert list(plan_of(tmp_path, {"sandbox": {}, "nodes": nodes}).nodes) == ["cp-1", "worker-1"]


def maybe(strategy):
    return st.none() | strategy


@st.composite
def labs(draw):
    nodes = {"cp": {"role": "control-plane", "address": "192.0.2.1"}}
    for index, gpus in enumerate(draw(st.lists(st.integers(0, 8), min_size=1, max_size=4))):
        nodes[f"n{index}"] = {
            "address": f"192.0.2.{index + 2}",
            "gpus": {"model": "a40", "count": gpus} if gpus else None,
            "cores": draw(maybe(st.integers(2, 64))),
            "memory": draw(maybe(st.integers(8, 256).map("{}Gi".format))),
        }
    run = {
        "model": "m",
        "data": "d.txt",
        "workers": draw(maybe(st.integers(1, 8))),
        "global_batch": draw(maybe(st.integers(1, 100))),
        "micro_batch": draw(maybe(st.integers(1, 6))),
        "gpus_per_pod": draw(st.sampled_from([None, None, 1, 2])),
    }
    quota = draw(st.sampled_from([{}, {}, {"gpus": 2}, {"cpu": 3}, {"memory": "16Gi"}]))
    return {"ssh": {}, "nodes": nodes, "quota": quota, "runs": {"a": run}}


@given(labs())
def test_a_plan_that_passes_fits_its_quota_and_its_nodes(lab):
    plan = planned(lab)
    if plan.findings.problems:
        assert all(problem.fix for problem in plan.findings.problems)
        return
    spec, config = plan.runs["a"].contract.run, plan.runs["a"].contract.ds_config
    rows = config["train_micro_batch_size_per_gpu"] * config["gradient_accumulation_steps"]
    assert config["train_batch_size"] == spec.workers * rows
    assert lab["runs"]["a"]["global_batch"] in (None, config["train_batch_size"])
    assert sum(group.pods * group.ranks_per_pod for group in spec.pods.groups) == spec.workers
    assert fits(plan.planned, plan.quota)
    # Each worker pod finds a node, even if the head were on every one of them.
    free = {n: node.room - BESIDE_WORKERS + Resources(pods=99) for n, node in plan.nodes.items()}
    for group in spec.pods.groups:
        pod = worker_pod(spec.pods, group, spec.accelerator == "gpu")
        for _ in range(group.pods):
            name = next(name for name in group.nodes or free if fits(pod, free[name]))
            free[name] -= pod


@given(st.integers(1, 4), st.integers(1, 300), maybe(st.integers(1, 9)))
def test_every_way_out_of_a_bad_batch_passes(workers, batch, micro_batch):
    run = {"workers": workers, "global_batch": batch, "micro_batch": micro_batch}
    problems = planned(example(**run)).findings.problems
    assert bool(problems) == bool(batch % (workers * (micro_batch or 1)))
    for key, value in re.findall(r"(?:(\w+): )?(\d+)", problems[0].fix if problems else ""):
        assert not planned(example(**{**run, key or "global_batch": int(value)})).findings.problems


@given(labs(), st.integers(1, 40), st.integers(2, 200))
def test_the_sizes_that_a_refusal_asks_for_are_enough(lab, cpu, gibibytes):
    lab["runs"]["a"] |= {"cpu_per_worker": cpu, "memory_per_worker": f"{gibibytes}Gi"}
    for problem in planned(lab).findings.problems:
        if "beside Ray's head" in problem.message:
            for key, value in re.findall(r"((?:nodes|quota)\.\S+): (\w+)", problem.fix):
                *parents, last = key.split(".")
                place = lab[parents[0]]
                lab[parents[0]] = place = dict(place)
                (place[parents[1]] if parents[1:] else place)[last] = value
    assert not [p for p in planned(lab).findings.problems if "beside Ray's head" in p.message]

"""Choosing a setting that fits, and refusing a run for which there is none."""

import copy
import json
import re
from dataclasses import replace

import pytest
import yaml
from hypothesis import given, settings
from labs import edited, example, plan_of, problems_of
from sized_labs import MODELS, RUN, labs, planned

from zerolab.lab.units import GIB
from zerolab.models.model import Model
from zerolab.plan.cluster.resources import BESIDE_WORKERS
from zerolab.plan.memory import Setting, estimate
from zerolab.plan.published import config_maps
from zerolab.training.contract import resume_rules
from zerolab.training.contract.spec import Contract


def chosen(lab):
    plan = planned(lab)
    assert plan.findings.problems == []
    return plan.runs[RUN]


def one_node(card, count, **run):
    lab = example(**run)
    del lab["nodes"]["gpu-2"]
    lab["nodes"]["gpu-1"]["gpus"] = {"model": card, "pci": [f"{n:02}:00" for n in range(count)]}
    return lab


def ways_out(lab):
    """The lab after each way out that its refusal names, done as the words say."""
    [problem] = planned(lab).findings.problems
    assert problem.message.startswith("does not fit")
    return {way: followed(lab, way) for way in problem.fix.split("\nor ")[:-1]}


def followed(lab, way):
    after = copy.deepcopy(lab)
    edits = re.findall(r"((?:runs|nodes|quota|storage)\.[\w.-]+)(?:: ({.*?}|\[.*?]|\w+))?", way)
    edited(after, {key: yaml.safe_load(value) for key, value in edits})
    for count, like in re.findall(r"add (\d+) nodes? like (\S+)", way):
        for number in range(int(count)):
            place = {"host": f"new{number}", "address": f"192.0.2.{100 + number}"}
            after["nodes"][f"new{number}"] = after["nodes"][like] | place
    return after


def test_llama_8b_with_lora_plans_on_the_example_lab():
    run = chosen(example(model="8b", lora={"rank": 16}))
    assert run.memory_checked
    assert (run.contract.run.lora.rank, run.contract.run.lora.alpha) == (16, 32)
    assert run.contract.ds_config["optimizer"]["params"]["lr"] == 2e-4
    assert 15 * GIB < run.contract.run.predicted.gpu_allocated_bytes < 24 * GIB


@pytest.mark.parametrize(
    ("target", "fix"),
    [("qproj", "did you mean q_proj?"), ("lm_head", "use q_proj"), ("all-linear", "remove")],
)
def test_a_layer_that_takes_no_adapter_is_refused(target, fix):
    targets = ["self_attn.v_proj", "up_proj"]
    run = chosen(example(model="8b", lora={"target_modules": targets}))
    assert run.contract.run.lora.target_modules == targets
    lab = example(model="8b", lora={"target_modules": [*targets, target]})
    [problem] = planned(lab).findings.problems
    assert problem.path == f"runs.{RUN}.lora.target_modules"
    assert (f"no layer {target} " in problem.message, problem.fix[: len(fix)]) == (True, fix)


def test_the_shared_disk_is_planned_for_what_is_kept_and_exported():
    def needs(**run):
        return chosen(example(model="8b", **run)).choice.best.estimate

    assert needs(lora={"merge": False}).shared_bytes < 2 * GIB < needs(lora=True).shared_bytes / 7
    five = needs(lora={"merge": False}, keep_checkpoints=5)
    assert five.shared_bytes == 6 * five.checkpoint_bytes


def test_a_schedule_is_refused_beside_that_of_an_own_file(tmp_path):
    lab = example(deepspeed_config="ds.json", warmup_steps=5, decay="cosine")
    config = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    assert plan_of(tmp_path, lab).runs[RUN].contract.run.warmup_steps == 5
    (tmp_path / "ds.json").write_text(json.dumps(config | {"scheduler": {"type": "WarmupLR"}}))
    paths = {problem.path for problem in problems_of(tmp_path, lab)}
    assert paths == {f"runs.{RUN}.warmup_steps", f"runs.{RUN}.decay"}


def test_its_full_tuning_is_refused_with_every_key_that_must_change():
    lab = edited(example(model="8b"), {"quota.memory": "64Gi", "storage.size": "100Gi"})
    ways = ways_out(lab)
    assert next(iter(ways)) == f"set runs.{RUN}.lora: {{rank: 16}}"
    keys = ["quota.memory", "nodes.gpu-1.memory", "nodes.gpu-2.memory", "storage.size"]
    assert keys in [re.findall(r"(\S+): ", way) for way in ways]
    assert any("GPUs in all" in way for way in ways)
    assert [way for way, after in ways.items() if planned(after).findings.problems] == []


def test_13b_on_two_3090s_is_refused_in_64gi_and_planned_with_enough_ram():
    lab = edited(one_node("rtx-3090", 2, model="13b"), {"storage.size": "1Ti"})
    small = edited(copy.deepcopy(lab), {"quota.memory": "64Gi", "nodes.gpu-1.memory": "512Gi"})
    [problem] = planned(small).findings.problems
    assert "of RAM for each worker (29.6 GiB available)" in problem.message
    run = chosen(edited(lab, {"nodes.gpu-1.memory": "512Gi"}))
    assert (run.zero.stage, run.zero.offload != "none") == (3, True)
    assert run.total.memory_bytes > 27 * 13e9


def test_70b_on_four_a100s_says_what_it_needs():
    ways = ways_out(one_node("a100-80gb", 4, model="70b"))
    ram = [
        after["nodes"]["gpu-1"]["memory"] for way, after in ways.items() if way[:9] == "set nodes"
    ]
    assert int(ram[0].removesuffix("Gi")) * GIB > 27 * 69e9
    assert any("GPUs in all" in way for way in ways)
    assert [way for way, after in ways.items() if planned(after).findings.problems] == []


@pytest.mark.parametrize("model", ["0.1b", "8b"])
@pytest.mark.parametrize("lack", [{"quota.memory": "12Gi"}, {"quota.pods": 4}])
def test_what_makes_room_for_the_pods_makes_room_for_the_model_too(model, lack):
    lab = edited(example(model=model), lack)
    [problem] = planned(lab).findings.problems
    assert "does not fit" not in problem.message
    for way in re.split(r"\nor |, or ", problem.fix):
        assert planned(followed(lab, way)).findings.problems == [], way


def test_a_way_out_that_takes_the_same_sizes_and_more_is_not_offered():
    lab = example(model="0.1b", workers=2)
    ways = ways_out(edited(lab, {"nodes.gpu-1.memory": "13Gi", "nodes.gpu-2.memory": "13Gi"}))
    [sizes] = (way for way in ways if way.startswith("set nodes"))
    assert [way for way in ways if sizes in way] == [sizes]


def test_what_the_run_sets_is_refused_and_not_changed():
    lab = example(model="1b", micro_batch=16, sequence_length=2048, gradient_checkpointing=False)
    assert any(way.startswith(f"remove runs.{RUN}.") for way in ways_out(lab))
    assert any("sequence_length" in way for way in ways_out(lab))
    lab["runs"][RUN]["check_memory"] = False
    run = chosen(lab)
    assert (run.batch.micro_batch, run.contract.run.gradient_checkpointing) == (16, False)
    assert (run.zero.offload != "nvme", run.reasons["zero"]) == (True, "the nearest to fitting")
    assert "planned only by check_memory: false" in str(planned(lab).findings.notes)


def test_a_parked_run_is_neither_read_nor_published(tmp_path):
    plan = plan_of(tmp_path, example(model="./absent", enabled=False, global_batch=3))
    assert plan.runs == {}
    assert not [name for name in config_maps(plan) if name.startswith("run-")]


def test_the_smallest_card_decides_and_its_memory_can_be_given():
    lab = edited(example(model="1b"), {"nodes.gpu-1.gpus.model": "a100-80gb"})
    assert chosen(lab).room.card.name == "rtx-3090"
    before = chosen(lab).contract.run.predicted.gpu_allocated_bytes
    after = chosen(edited(lab, {"nodes.gpu-2.gpus.memory": "7Gi"}))
    assert after.contract.run.predicted.gpu_allocated_bytes < 7 * GIB < before


def test_a_run_can_be_kept_to_the_large_cards_and_is_told_so():
    lab = edited(example(model="13b", lora=True), {"nodes.gpu-1.gpus.model": "a100-80gb"})
    lab["runs"][RUN]["zero"] = {"stage": 2}
    lab["nodes"]["gpu-2"]["gpus"]["model"] = "t4"
    assert "on each t4" in planned(lab).findings.problems[0].message
    run = chosen(ways_out(lab)[f"set runs.{RUN}.nodes: [gpu-1]"])
    assert (run.precision, run.batch.workers) == ("bf16", 2)
    assert [group.nodes for group in run.contract.run.pods.groups] == [("gpu-1",)]
    [problem] = planned(example(model="1b", nodes="gpu-3")).findings.problems
    assert (problem.path, "did you mean gpu-" in problem.fix) == (f"runs.{RUN}.nodes", True)


def test_a_way_out_that_only_adds_to_another_is_left_out():
    lab = edited(example(model="1b"), {"storage.size": "10Gi"})
    assert list(ways_out(lab)) == [f"set runs.{RUN}.lora: {{rank: 16}}", "set storage.size: 50Gi"]


def test_nvme_on_machines_without_a_scratch_disk_is_refused_before_its_memory():
    lab = edited(example(model="70b", zero={"offload": "nvme"}), {"proxmox": None, "ssh": {}})
    [problem] = planned(lab).findings.problems
    assert "only a Proxmox VM" in problem.message


def test_a_slow_network_changes_the_choice_and_is_warned_of():
    run = {"model": "3b", "sequence_length": 2048}
    slow, fast = (edited(example(**run), {"network.link_gbps": g}) for g in (1, 400))
    for lab in slow, fast:
        edited(lab, {f"nodes.gpu-{n}.memory": "256Gi" for n in (1, 2)})
    assert "wait for the network" in str(planned(slow).findings.notes)
    assert planned(fast).findings.notes == []
    # Each step then sends as little as it can: one reduction, or at stage 3 one pass.
    assert chosen(slow).zero.stage == 1 or chosen(slow).batch.accumulation == 1
    assert chosen(slow).choice.best.setting != chosen(fast).choice.best.setting
    assert planned(one_node("rtx-3090", 2, model="1b")).findings.notes == []


def test_each_faster_setting_lost_for_its_memory():
    choice = chosen(example(model="1b", sequence_length=2048)).choice
    assert choice.lost
    for trial in choice.lost:
        assert trial.time.total_s <= choice.best.time.total_s
        assert trial.uses["gpu"].is_short or trial.uses["ram"].is_short or "scratch" in trial.uses


def test_of_the_settings_within_5_percent_of_the_fastest_the_roomiest_is_taken():
    choice = chosen(one_node("rtx-3090", 1, model="8b", lora=True, sequence_length=512)).choice
    fastest, *others = (each for each in choice.candidates if not each.short)
    near = [each for each in others if each.time.total_s <= 1.05 * fastest.time.total_s]
    needs = [each.uses["gpu"].needed_bytes for each in near if each.zero.offload == "none"]
    assert choice.best in near
    assert choice.best.uses["gpu"].needed_bytes == min(needs) < fastest.uses["gpu"].needed_bytes


def test_offload_is_pinned_only_where_the_ram_allows():
    def is_pinned(memory):
        lab = one_node("a100-80gb", 1, model="3b", zero={"stage": 3, "offload": "all"})
        config = chosen(edited(lab, {"nodes.gpu-1.memory": memory})).contract.ds_config
        return config["zero_optimization"]["offload_optimizer"]["pin_memory"]

    assert (is_pinned("256Gi"), is_pinned("120Gi")) == (True, False)


def test_hpz_is_taken_between_hosts_where_the_cards_have_room():
    lab = example(model="13b", lora=True, zero={"stage": 3})
    assert chosen(lab).zero.hpz_ranks == 1
    edited(lab, {f"nodes.gpu-{n}.gpus.model": "a40" for n in (1, 2)})
    assert chosen(lab).contract.ds_config["zero_optimization"]["zero_hpz_partition_size"] == 2


def test_only_half_of_the_layers_are_checkpointed_if_that_is_enough():
    run = {"model": "8b", "lora": True, "sequence_length": 1280, "global_batch": 1}
    spec = chosen(one_node("rtx-3090", 1, **run)).contract.run
    assert (spec.gradient_checkpointing, spec.checkpointed_layers) == (True, 16)
    spec = chosen(one_node("rtx-3090", 1, gradient_checkpointing=True, **run)).contract.run
    assert (spec.gradient_checkpointing, spec.checkpointed_layers) == (True, None)


def test_a_warm_up_that_is_longer_than_the_run_is_refused(tmp_path):
    [problem] = planned(example(model="1b", steps=50, warmup_steps=100)).findings.problems
    assert (problem.path, problem.fix) == (
        f"runs.{RUN}.warmup_steps",
        "use about 5, or raise steps",
    )
    lab = with_file(tmp_path, OWN | {"scheduler": {"type": "WarmupLR"}}, steps=50)
    [problem] = problems_of(tmp_path, lab)
    assert "a warm-up of 1000 steps" in problem.message


def test_nvme_is_chosen_where_only_the_scratch_disk_is_large_enough():
    sizes = {"nodes.gpu-1.memory": "128Gi", "nodes.gpu-1.scratch": "1Ti", "storage.size": "2Ti"}
    run = chosen(edited(one_node("rtx-3090", 2, model="13b"), sizes))
    block = run.contract.ds_config["zero_optimization"]["offload_param"]
    assert (run.zero.offload, block["device"]) == ("nvme", "nvme")
    assert block["buffer_size"] >= 32000 * 5120 / 2


def test_without_named_cards_only_ram_is_checked():
    lab = {"kubeconfig": "k", "quota": {"cpu": 8, "memory": "64Gi", "gpus": 2}}
    lab["runs"] = {RUN: {"model": "1b", "data": "d.txt"}}
    assert "checked at submission" in str(planned(lab).findings.notes)
    lab["runs"][RUN] |= {"model": "13b", "zero": {"offload": "all"}}
    assert any("quota.memory" in way for way in ways_out(lab))


OWN = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
}


_CYCLE = {"type": "OneCycle", "params": {"cycle_min_lr": 1e-5, "cycle_max_lr": 1e-4}}
ADAGRAD_CYCLE = {"optimizer": {"type": "Adagrad"}, "scheduler": _CYCLE}
QUOTED_LENGTH = {"scheduler": {"type": "CosineAnnealingLR", "params": {"T_max": "1000"}}}


def with_file(tmp_path, content, **run):
    (tmp_path / "ds.json").write_text(f"// mine\n{json.dumps(content, indent=1)}")
    return example(deepspeed_config="ds.json", **run)


def test_an_own_file_is_filled_from_the_run(tmp_path):
    run = plan_of(tmp_path, with_file(tmp_path, OWN)).runs[RUN]
    config = run.contract.ds_config
    assert (run.zero.stage, run.precision, run.memory_checked) == (3, "bf16", True)
    assert config["train_micro_batch_size_per_gpu"] == run.batch.micro_batch > 1
    assert config["zero_optimization"]["reduce_bucket_size"] == 2048**2
    assert "auto" not in json.dumps(config)
    assert run.contract.run.learning_rate == 2e-5  # the file has no optimizer


def test_what_an_own_file_sets_stays(tmp_path):
    lab = with_file(tmp_path, OWN | {"gradient_accumulation_steps": 8, "gradient_clipping": 0.3})
    run = plan_of(tmp_path, lab).runs[RUN]
    assert (run.batch.micro_batch, run.batch.accumulation) == (2, 8)
    assert run.contract.ds_config["gradient_clipping"] == 0.3


@pytest.mark.parametrize(
    ("content", "run", "key", "words"),
    [
        ({"train_batch_size": 32}, {}, "global_batch", "is 64, and ds.json sets 32"),
        ({"gradient_accumulation_steps": 5}, {}, "global_batch", "use 60"),
        ({"gradient_clipping": 2}, {"gradient_clipping": 1}, "gradient_clipping", "sets 2"),
        ({"zero_optimisation": {}}, {}, "deepspeed_config", "ds.json, line 12: zero_optimisation"),
        ({"tensor_parallel": {"autotp_size": 2}}, {}, "deepspeed_config", "valid DeepSpeed"),
        (ADAGRAD_CYCLE, {}, "deepspeed_config", "which Adagrad does not have"),
        (QUOTED_LENGTH, {}, "deepspeed_config", "T_max"),
        ({"wandb": {"enabled": True}}, {}, "deepspeed_config", "pods do not have"),
        ({}, {"zero": {"stage": 3}}, "deepspeed_config", "keep one"),
    ],
)
def test_an_own_file_that_cannot_run_is_refused(tmp_path, content, run, key, words):
    [problem] = problems_of(tmp_path, with_file(tmp_path, OWN | content, **run))
    assert problem.path == f"runs.{RUN}.{key}"
    assert words in str(problem)


def test_an_own_files_tensorboard_block_gives_way_to_zerolabs_logs(tmp_path):
    block = {"tensorboard": {"enabled": True, "output_path": "logs/"}}
    plan = plan_of(tmp_path, with_file(tmp_path, OWN | block))
    assert "tensorboard" not in plan.runs[RUN].contract.ds_config
    assert any("tensorboard/ in each submission's folder" in note for note in plan.findings.notes)


def test_an_own_files_nvme_buffers_must_hold_the_model(tmp_path):
    def lab(**buffers):
        block = {"device": "nvme", "nvme_path": "/mine", **buffers}
        zero = {"stage": 3, "offload_param": block, "stage3_max_reuse_distance": 0}
        content = with_file(tmp_path, OWN | {"zero_optimization": zero})
        return edited(content, {f"nodes.gpu-{n}.scratch": "1Ti" for n in (1, 2)})

    problems = [p for p in problems_of(tmp_path, lab(buffer_size=10**6)) if "set it to" in p.fix]
    sizes = dict(re.search(r"\.(\w+) is .* (\d+)", p.message).groups() for p in problems)
    assert sizes.keys() == {"buffer_size", "buffer_count"}
    enough = {key: int(size) for key, size in sizes.items()}
    assert enough["buffer_size"] >= 32000 * 2048 / 4
    assert plan_of(tmp_path, edited(lab(**enough), {f"runs.{RUN}.check_memory": False})).runs


@settings(max_examples=60)
@given(labs())
def test_a_plan_that_passes_fits_and_every_way_out_of_one_that_does_not_passes(lab):
    problems = planned(lab).findings.problems
    if problems and not problems[0].message.startswith("does not fit"):
        return
    for way, after in ways_out(lab).items() if problems else [("", lab)]:
        if way != "use a smaller model or larger cards":
            assert_fits(after, way)


def assert_fits(lab, way):
    """Estimated afresh, from the contract alone."""
    plan, asked = planned(lab), lab["runs"][RUN]
    assert plan.findings.problems == [], way
    run, config = plan.runs[RUN], plan.runs[RUN].contract.ds_config
    spec, pods = run.contract.run, run.contract.run.pods
    setting = Setting.from_ds_config(
        config,
        ranks=spec.workers,
        sequence_length=spec.sequence_length,
        checkpointing=spec.gradient_checkpointing,
        lora_rank=spec.lora and spec.lora.rank,
        card_bytes=run.room.card.memory_bytes,
    )
    setting = replace(
        setting,
        quantization=spec.quantization,
        checkpointed_layers=spec.checkpointed_layers,
        capability=run.room.card.capability,
    )
    needs = estimate(Model("config", None, MODELS[asked["model"]]).shape, setting)
    assert plan.planned.memory_bytes <= plan.quota.memory_bytes
    assert needs.shared_bytes <= plan.storage.size_bytes
    for group in pods.groups:
        pod_bytes = pods.rank_memory_bytes * group.ranks_per_pod
        assert needs.pod_memory_bytes(group.ranks_per_pod) <= pod_bytes
        for name, node in plan.nodes.items():
            if name in (group.nodes or plan.nodes) and node.room.gpus >= group.ranks_per_pod:
                assert needs.gpu_required_bytes <= node.card.memory_bytes
                assert pod_bytes + BESIDE_WORKERS.memory_bytes <= node.room.memory_bytes
                scratch_bytes = plan.lab.nodes[name].scratch_bytes or 0
                assert needs.nvme_bytes_per_rank * group.ranks_per_pod <= scratch_bytes
    got = {"micro_batch": setting.micro_batch, "global_batch": config["train_batch_size"]}
    got |= {"gradient_checkpointing": setting.checkpointing, "precision": setting.precision}
    got |= {"stage": setting.stage, "offload": setting.offload}
    wanted = asked | (asked.get("zero") or {})
    assert_fallbacks_keep_to(run.contract, wanted)
    assert {key: value for key, value in got.items() if wanted.get(key) not in (None, value)} == {}


def assert_fallbacks_keep_to(contract, wanted):
    for fallback in contract.run.fallbacks:
        assert resume_rules.refusals(contract, Contract(contract.run, fallback.ds_config)) == []
        setting = Setting.from_ds_config(
            fallback.ds_config, ranks=contract.run.workers, sequence_length=1
        )
        got = {
            key: getattr(setting, key) for key in ("micro_batch", "precision", "stage", "offload")
        }
        got["gradient_checkpointing"] = fallback.gradient_checkpointing
        assert [key for key, value in got.items() if wanted.get(key) not in (None, value)] == []
        assert fallback.predicted.host_bytes < contract.run.pods.rank_memory_bytes

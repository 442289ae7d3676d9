from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from labs import ROOT, example, plan_of
from memory_data import LLAMA_7B, LLAMA_8B, LLAMA_13B, LLAMA_70B, decoder
from traced import profile_of

from zerolab.lab.cards import CARDS
from zerolab.lab.stack import find_stack
from zerolab.lab.units import GIB
from zerolab.models.families import family_shape
from zerolab.models.lock import resolve_models
from zerolab.models.shapes import Block
from zerolab.plan.load import load_plan
from zerolab.plan.memory import Setting, estimate, model_states, nvme_buffers
from zerolab.plan.memory.activations import activations, layer_bytes_per_token
from zerolab.plan.run.zero import PRESETS, preset_config

SEVEN = family_shape(LLAMA_7B)


def setting(**changes):
    return Setting(**{"ranks": 4, "stage": 2, "micro_batch": 1, "sequence_length": 512} | changes)


def read(config, ranks=4, **more):
    return Setting.from_ds_config(config, ranks=ranks, sequence_length=512, **more)


@pytest.mark.parametrize(
    ("ranks", "gigabytes"),
    [
        (1, (120, 120, 120, 120)),
        (4, (120, 52.5, 41.3, 30)),
        (16, (120, 35.6, 21.6, 7.5)),
        (64, (120, 31.4, 16.6, 1.88)),
        (256, (120, 30.4, 15.4, 0.47)),
        (1024, (120, 30.1, 15.1, 0.12)),
    ],
)
def test_the_model_states_are_those_of_the_zero_paper(ranks, gigabytes):
    shape = replace(SEVEN, blocks=(Block((75_000_000,), 100),))
    for stage, expected in enumerate(gigabytes):
        states = model_states(shape, setting(ranks=ranks, stage=stage))
        total = states.weights_bytes + states.gradients_bytes + states.optimizer_bytes
        assert total / 1e9 == pytest.approx(expected, abs=0.051 if expected > 2 else 0.0051)


def kept_by_autograd(config, dtype, lora_rank, length, packed):
    import peft
    import torch
    import transformers

    from zerolab.training.kernels import attention

    parsed = transformers.AutoConfig.for_model(**config)
    model = transformers.AutoModelForCausalLM.from_config(parsed, dtype=getattr(torch, dtype))
    inputs = {"input_ids": torch.arange(length)[None] % 64, "use_cache": False}
    if packed:
        eager = model.config._attn_implementation == "eager"
        inputs["documents"] = attention.Documents((length // 2,) * 2, None, eager)
        model.set_attn_implementation(attention.NAME)
    if lora_rank:
        names = [name for name, _ in model.named_modules() if name.endswith("_proj")]
        lora = peft.LoraConfig(r=lora_rank, target_modules=names)
        model = peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.train()(**inputs)
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    return sum(t.untyped_storage().nbytes() for at, t in kept.items() if at not in weights)


@pytest.mark.parametrize(
    ("family", "precision", "lora_rank"),
    [
        *(
            (family, "bf16", None)
            for family in ("llama", "qwen3", "gemma2", "mixtral", "qwen3_moe")
        ),
        *((family, "fp32", None) for family in ("llama", "gemma2", "gpt2")),
        *((family, "bf16", 4) for family in ("llama", "qwen3", "gemma2")),
        ("mistral", "bf16", None),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_a_layer_keeps_what_autograd_says_it_keeps(family, precision, lora_rank, packed):
    def config(layers):
        if family == "gpt2":
            return {"model_type": family, "n_embd": 128, "n_head": 4, "n_layer": layers}
        experts = {"num_experts_per_tok": 2, "num_local_experts": 4, "moe_intermediate_size": 96}
        return decoder(
            128, layers, 4, 2, 320, 99, family, head_dim=48, sliding_window=32, **experts
        )

    dtype = {"bf16": "bfloat16", "fp32": "float32"}[precision]
    tokens = 64 * (1 + packed)
    one, two = (kept_by_autograd(config(n), dtype, lora_rank, tokens, packed) for n in (1, 2))
    ours = setting(precision=precision, lora_rank=lora_rank, sequence_length=64, accelerator="cpu")
    per_token = layer_bytes_per_token(family_shape(config(2)), replace(ours, own_loop=packed))
    assert per_token == pytest.approx((two - one) / tokens, rel=0.04)


@pytest.mark.parametrize("name", PRESETS)
def test_our_own_configs_are_read(name):
    found = read(preset_config(PRESETS[name], "fp16"))
    assert (found.stage, found.offload) == (PRESETS[name].stage, PRESETS[name].offload)
    assert (found.precision, found.optimizer) == ("fp16", "torch_fused")
    assert found.pin_memory == (found.offload == "none")
    assert found.reduce_bucket_size == (4096**2 if found.stage == 3 else 50_000_000)


def test_missing_keys_take_deepspeeds_defaults():
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    zero = {
        "stage": 3,
        "offload_optimizer": {"device": "nvme"},
        "offload_param": {"device": "nvme"},
    }
    ours, theirs = read({"zero_optimization": zero}), DeepSpeedZeroConfig(**zero)
    same = (
        *("reduce_bucket_size", "prefetch_bucket_size", "param_persistence_threshold"),
        *("max_live_parameters", "max_reuse_distance", "sub_group_size"),
    )
    assert [getattr(ours, key) for key in same] == [getattr(theirs, key) for key in same]
    for key in "buffer_size", "buffer_count", "max_in_cpu":
        assert getattr(ours, f"nvme_{key}") == getattr(theirs.offload_param, key)
    assert ours.nvme_optimizer_buffer_count == theirs.offload_optimizer.buffer_count
    assert (ours.overlaps, ours.pin_memory) == (theirs.overlap_comm, True)
    assert not read({"zero_optimization": {"stage": 2}}).overlaps


def test_a_users_own_file_is_read():
    zero = {"stage": 3, "offload_param": {"device": "cpu"}, "stage3_max_live_parameters": 1e8}
    batch = {"train_batch_size": 64, "gradient_accumulation_steps": 2}
    found = read({**batch, "optimizer": {"type": "AdamW"}, "zero_optimization": zero})
    assert (found.micro_batch, found.accumulation, found.max_live_parameters) == (8, 2, 10**8)
    assert (found.precision, found.optimizer) == ("fp32", "torch_fused")
    terms = estimate(SEVEN, found).gpu_terms
    assert "optimizer" in terms
    assert "weights" not in terms


def test_llama_8b_with_lora_fits_the_example_lab_and_full_tuning_does_not(tmp_path):
    contract = plan_of(tmp_path, example(micro_batch=1)).runs["optimization-run"].contract
    shape, pod_bytes = family_shape(LLAMA_8B), (64 - 4.75) / 2 * GIB
    lora = estimate(shape, read(contract.ds_config, lora_rank=16, checkpointing=True))
    assert lora.gpu_required_bytes < CARDS["rtx-3090"].memory_bytes
    assert lora.pod_memory_bytes(2) < pod_bytes
    full = setting(stage=3, checkpointing=True, pin_memory=False, pin_parameters=False)
    assert estimate(shape, full).gpu_required_bytes > CARDS["rtx-3090"].memory_bytes
    assert estimate(shape, replace(full, offload="optimizer")).pod_memory_bytes(2) > pod_bytes


def test_the_demo_fits_its_pods_with_everything_in_host_memory():
    stack = find_stack(str(ROOT / "stacks/Pulumi.local.yaml"))
    plan = load_plan(stack)
    shape, contract = resolve_models(plan.lab, stack)[0]["demo"].shape, plan.runs["demo"].contract
    found = Setting.from_ds_config(
        contract.ds_config, ranks=2, sequence_length=48, accelerator="cpu"
    )
    result = estimate(shape, found)
    assert result.gpu_required_bytes == 0
    assert result.host_terms["weights"] == 4 * shape.parameters
    assert result.pod_memory_bytes(1) <= contract.run.pods.rank_memory_bytes


def test_stage_3_with_lora_counts_the_whole_base_model_unless_our_loop_releases_it():
    shape, theirs = family_shape(LLAMA_70B), setting(stage=3, lora_rank=16, checkpointing=True)
    ours, weights = replace(theirs, own_loop=True), 2 * shape.parameters
    assert estimate(shape, theirs).gpu_allocated_bytes > 1.25 * weights
    assert 0.25 * weights < estimate(shape, ours).gpu_allocated_bytes < 0.3 * weights


def test_our_loop_is_planned_with_a_slice_of_the_logits_where_it_surely_gets_one():
    shape = family_shape(LLAMA_8B)
    ours = setting(own_loop=True, lora_rank=16, micro_batch=16, checkpointing=True)
    whole = 12 * ours.tokens * shape.vocabulary
    scaled = profile_of(LLAMA_8B | {"model_type": "granite", "logits_scaling": 2.0}).shape
    assert activations(scaled, ours).logits_bytes == whole
    assert 6 * 2**26 < activations(shape, ours).logits_bytes < whole / 20


def test_a_tight_card_moves_the_flat_copy_of_the_weights_to_the_host():
    roomy = setting(ranks=64, offload="optimizer", checkpointing=True)
    on_card, on_host = (estimate(SEVEN, replace(roomy, card_bytes=n * GIB)) for n in (80, 24))
    assert on_card.gpu_allocated_bytes == 4 * SEVEN.parameters > 24 * GIB
    assert on_host.gpu_required_bytes < 24 * GIB
    assert on_host.host_bytes_per_rank > 4 * SEVEN.parameters > on_card.host_bytes_per_rank


def test_without_overlap_stage_1_holds_every_gradient():
    many = setting(stage=1, ranks=64, checkpointing=True, overlap_comm=False)
    assert estimate(SEVEN, many).gpu_terms["gradients"] > 2 * SEVEN.parameters


def test_resuming_takes_host_memory_that_training_does_not():
    result = estimate(SEVEN, setting(stage=3))
    assert result.host_required_bytes_per_rank > 12 * SEVEN.parameters / 4
    assert result.host_bytes_per_rank < 12 * SEVEN.parameters / 4


def test_the_disks_hold_three_checkpoints_and_lora_saves_only_adapters():
    full, lora = (estimate(SEVEN, setting(lora_rank=rank)) for rank in (None, 16))
    assert full.shared_bytes == 3 * full.checkpoint_bytes == 36 * SEVEN.parameters
    assert lora.checkpoint_bytes == 12 * 39_976_960
    assert lora.shared_bytes > lora.export_bytes > 2 * SEVEN.parameters
    assert full.nvme_bytes == 0
    assert estimate(SEVEN, setting(stage=3, offload="nvme")).nvme_bytes == 18 * SEVEN.parameters


def test_nvme_buffers_hold_the_largest_partition_and_all_that_is_gathered():
    one = nvme_buffers(SEVEN, setting(ranks=1, stage=3, offload="nvme"))
    assert one.buffer_size == 32000 * 4096
    assert one.buffer_count > 7 * 10**9 // SEVEN.layer_parameters
    lean = setting(ranks=3, stage=3, offload="nvme", max_live_parameters=0, max_reuse_distance=0)
    assert 32000 * 4096 / 3 <= nvme_buffers(SEVEN, lean).buffer_size < 32000 * 4096 / 2.9
    assert nvme_buffers(SEVEN, lean).buffer_count < one.buffer_count / 2


SHAPES = [family_shape(c) for c in (LLAMA_8B, LLAMA_13B, {"model_type": "gpt2"})]
SHAPES += [family_shape({"model_type": family}) for family in ("gemma2", "qwen3_moe")]
ZEROS = [(0, "none"), (1, "none"), (2, "none"), (2, "optimizer"), (3, "none"), (3, "all")]
SETTINGS = st.builds(
    lambda zero, **more: setting(stage=zero[0], offload=zero[1], **more),
    zero=st.sampled_from([*ZEROS, (1, "optimizer"), (3, "nvme")]),
    ranks=st.integers(1, 64),
    micro_batch=st.integers(1, 16),
    accumulation=st.integers(1, 2),
    checkpointing=st.booleans(),
    fused_loss=st.booleans(),
    own_loop=st.booleans(),
    lora_rank=st.sampled_from([None, 16]),
    overlap_comm=st.booleans(),
    precision=st.sampled_from(["bf16", "fp32"]),
    accelerator=st.sampled_from(["gpu", "cpu"]),
    reduce_bucket_size=st.sampled_from([10**6, 5 * 10**8]),
)


@given(st.sampled_from(SHAPES), SETTINGS)
def test_a_larger_batch_never_needs_less_and_required_covers_the_peak(shape, small):
    first = estimate(shape, small)
    second = estimate(shape, replace(small, micro_batch=small.micro_batch + 1))
    assert first.gpu_allocated_bytes <= first.gpu_required_bytes <= second.gpu_required_bytes
    assert first.host_bytes_per_rank < first.host_required_bytes_per_rank
    assert first.host_required_bytes_per_rank < first.pod_memory_bytes(1)
    assert first.pod_memory_bytes(1) <= second.pod_memory_bytes(1)
    terms = first.gpu_terms, first.gpu_overhead_terms, first.host_terms
    assert all(type(size) is int and size > 0 for each in terms for size in each.values())

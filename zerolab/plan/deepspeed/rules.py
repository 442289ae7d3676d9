"""Keys that are each valid, and together fail or do nothing."""

from zerolab.plan.deepspeed import optimizers
from zerolab.plan.deepspeed.draft import OFFLOAD_OPTIMIZER, OFFLOAD_PARAM, STAGE, ZERO, Draft
from zerolab.plan.deepspeed.keys import DTYPES, STAGE_1_AND_2_KEYS, STAGE_3_KEYS

LOW_PRECISION_STATES = (
    "fp16.fp16_master_weights_and_grads",
    "bf16.bf16_master_weights_and_grads",
    "bf16.bf16_optimizer_states",
)
_NVME_KEYS = (
    *("nvme_path", "buffer_count", "buffer_size", "max_in_cpu"),
    *("pipeline_read", "pipeline_write", "fast_init"),
)


def check_file(draft: Draft) -> None:
    """The rules that hold whatever the run fills in."""
    if draft.get("bf16.enabled") is True and draft.get("fp16.enabled") is True:
        draft.problem(
            "bf16.enabled",
            "is true, and so is fp16.enabled; DeepSpeed takes only one",
            'keep one, or set both to "auto"',
        )
    # A stage that could not be read is not stage 0, and would make every offload look ignored.
    if not draft.has_fault(STAGE):
        stage = draft.get(STAGE, 0)
        _offloads(draft, stage)
        _stage(draft, stage)
        _idle_keys(draft, stage)
    _nvme(draft)
    _quantization(draft)


def _offloads(draft: Draft, stage: int) -> None:
    if draft.device(OFFLOAD_PARAM) and stage < 3:
        draft.problem(
            f"{OFFLOAD_PARAM}.device",
            f"offload_param needs stage 3; at stage {stage} DeepSpeed would ignore it silently",
            f"set {STAGE} to 3, or remove the offload",
        )
    device = draft.device(OFFLOAD_OPTIMIZER)
    if device and stage == 0:
        draft.problem(
            f"{OFFLOAD_OPTIMIZER}.device",
            "offload_optimizer needs stage 1, 2 or 3; stage 0 offloads nothing",
            f"set {STAGE} to {3 if device == 'nvme' else 2}, or remove the offload",
        )
    elif device == "nvme" and stage < 3:
        draft.problem(
            f"{OFFLOAD_OPTIMIZER}.device",
            f"nvme needs stage 3; at stage {stage} DeepSpeed would never write to the disk",
            f'set {STAGE} to 3, or use "cpu"',
        )


def _stage(draft: Draft, stage: int) -> None:
    def needs(path: str, used: object, *stages: int) -> None:
        if used and stage not in stages:
            allowed = " or ".join(map(str, stages))
            message = f"DeepSpeed refuses this value at stage {stage}"
            draft.problem(path, message, f"remove it, or set {STAGE} to {allowed}")

    needs(f"{OFFLOAD_OPTIMIZER}.ratio", draft.get(f"{OFFLOAD_OPTIMIZER}.ratio", 1) < 1, 3)
    needs(f"{ZERO}.compute_grad_norm", draft.get(f"{ZERO}.compute_grad_norm") is False, 1, 2)
    needs(f"{ZERO}.reflow", draft.get(f"{ZERO}.reflow") is not None, 3)
    needs("gradient_allreduce_op", draft.get("gradient_allreduce_op") == "sum", 0, 1, 2)
    for path in LOW_PRECISION_STATES:
        needs(path, draft.get(path), 1, 2, 3)
    if stage >= 2 and draft.get(f"{ZERO}.reduce_scatter", True):
        for path, neutral in ("prescale_gradients", False), ("gradient_predivide_factor", 1):
            if draft.get(path, neutral) != neutral:
                message = f"DeepSpeed refuses it at stage {stage} with reduce_scatter"
                draft.problem(path, message, f"remove it, or set {ZERO}.reduce_scatter to false")
    name = optimizers.optimizer_name(draft)
    known = map(str.lower, (*optimizers.OWN_OPTIMIZERS, *optimizers.TORCH_OPTIMIZERS))
    untested = name in known and name not in optimizers.TESTED_WITH_ZERO
    if stage and untested and not draft.get("zero_allow_untested_optimizer"):
        draft.problem(
            "optimizer.type",
            f"DeepSpeed refuses {draft.get('optimizer.type')} with ZeRO, as untested",
            'use AdamW, or add "zero_allow_untested_optimizer": true',
        )


def _idle(draft: Draft, block: str, keys: list[str], why: str) -> None:
    if keys:
        draft.note(block, f"no effect {why}: {', '.join(keys)}")


def _idle_keys(draft: Draft, stage: int) -> None:
    others = STAGE_1_AND_2_KEYS if stage == 3 else STAGE_3_KEYS
    keys = [key for key in draft.get(ZERO, {}) if key in others or stage == 0]
    keys = [key for key in keys if key not in ("stage", "offload_param", "offload_optimizer")]
    _idle(draft, ZERO, keys, f"at stage {stage}")
    if draft.get(STAGE) is None:
        draft.note(STAGE, "is not set, which means stage 0: every worker holds everything")
    if draft.get("activation_checkpointing"):
        draft.note(
            "activation_checkpointing",
            "no effect unless the model calls deepspeed.checkpointing; Hugging Face models do not",
        )


def _nvme(draft: Draft) -> None:
    blocks = (OFFLOAD_OPTIMIZER, OFFLOAD_PARAM)
    for block in blocks:
        device, keys = draft.device(block), draft.get(block, {})
        path = f"{block}.nvme_path"
        if device == "nvme" and not draft.get(path) and not draft.has_fault(path):
            draft.problem(
                path,
                "is missing, and the device is nvme",
                'add a folder on a local disk, such as "nvme_path": "/scratch"',
            )
        elif device == "cpu":
            _idle(draft, block, [key for key in keys if key in _NVME_KEYS], "without NVMe")
        elif not device:
            _idle(draft, block, [key for key in keys if key != "device"], "without a device")
    if draft.get("aio") and "nvme" not in map(draft.device, blocks):
        draft.note("aio", "no effect on training without NVMe offload")


def _quantization(draft: Draft) -> None:
    for name in "forward", "dx", "dw":
        path = f"quantization.subchannel.{name}"
        gemm = draft.get(path, {})
        size, form = gemm.get("block_size", 128), gemm.get("format")
        rotated = gemm.get("hadamard_size", 0) > size and (size or form != "none")
        if rotated or (size == 0 and form == "int8"):
            message = f"{size} is too small for this format and hadamard_size"
            draft.problem(f"{path}.block_size", message, "use 256")


def check_filled(draft: Draft, precision: str, workers: int) -> None:
    """The rules that need the run's precision or its workers, and those that share their keys."""
    stage = draft.get(STAGE)

    def differs(key: str) -> bool:
        return draft.get(f"data_types.{key}", precision) not in DTYPES[precision]

    for key in ("param_dtype", "grad_accum_dtype") if stage == 0 else ("param_dtype",):
        if differs(key):
            message = f"differs from the model's {precision}, which DeepSpeed refuses here"
            draft.problem(f"data_types.{key}", message, "remove it")
    fp16_masters, bf16_masters, bf16_states = LOW_PRECISION_STATES
    if draft.get(bf16_states) and not draft.get(bf16_masters):
        draft.problem(bf16_states, "needs bf16 master weights", f"set {bf16_masters} to true")
    for path in (fp16_masters,) if draft.get(bf16_states) else (fp16_masters, bf16_masters):
        if stage and draft.get(path) and not draft.device(OFFLOAD_OPTIMIZER):
            message = "needs DeepSpeed's CPU Adam"
            draft.problem(path, message, f'remove it, or set {OFFLOAD_OPTIMIZER}.device to "cpu"')
    if precision == "fp16" and draft.get("fp16.loss_scale_window") == 0:
        if not draft.get("fp16.loss_scale"):
            draft.problem("fp16.loss_scale_window", "0 cannot be a window", "use 1000")
    elif precision != "fp16":
        _idle(draft, "fp16", [key for key in draft.get("fp16") if key != "enabled"], "while off")
    groups = "tensor_parallel.autotp_size", "sequence_parallel_size"
    for path in *groups, f"{ZERO}.zero_hpz_partition_size":
        if workers % (size := draft.get(path) or 1):
            message = f"groups of {size} cannot be made of {workers} worker(s)"
            draft.problem(path, message, f"use a multiple of {size} workers, or remove it")

    zenflow = draft.get(f"{ZERO}.zenflow") is not None
    compiled = draft.get("compile.deepcompile")
    if draft.get("gradient_allreduce_op") == "sum" and (zenflow or compiled):
        message = "sum works with neither zenflow nor deepcompile"
        draft.problem("gradient_allreduce_op", message, "use mean")
    offloaded = draft.device(OFFLOAD_OPTIMIZER)
    if zenflow and stage in (1, 2) and not offloaded:
        fix = f'remove it, or set {OFFLOAD_OPTIMIZER}.device to "cpu"'
        draft.problem(f"{ZERO}.zenflow", "needs an offloaded optimizer", fix)
    clips = draft.get("gradient_clipping")
    if draft.get(f"{ZERO}.compute_grad_norm") is False and stage in (1, 2) and (clips or offloaded):
        message = "false works with neither gradient_clipping above 0 nor an offloaded optimizer"
        draft.problem(f"{ZERO}.compute_grad_norm", message, "remove it")
    if draft.get(f"{ZERO}.reflow") is None:
        return
    obstacles = {
        "fp32": precision == "fp32",
        "an optimizer that is not offloaded": not offloaded,
        "an offload ratio below 1": draft.get(f"{OFFLOAD_OPTIMIZER}.ratio", 1) < 1,
        "super_offload": draft.get(f"{OFFLOAD_OPTIMIZER}.super_offload"),
        "zenflow": zenflow,
        "deepcompile": compiled,
        "Muon": optimizers.optimizer_name(draft) == "muon",
        "torch_autocast": draft.get("torch_autocast.enabled"),
        "another grad_accum_dtype than the model's": differs("grad_accum_dtype"),
        "16-bit master weights": any(map(draft.get, LOW_PRECISION_STATES)),
    }
    if found := [name for name, present in obstacles.items() if present]:
        message = f"does not work with {' or '.join(found)}"
        draft.problem(f"{ZERO}.reflow", message, "remove the reflow block")

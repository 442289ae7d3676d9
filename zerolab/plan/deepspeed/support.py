"""Valid DeepSpeed that the bundled training loop or the memory model cannot honour."""

from dataclasses import replace
from typing import Any

from zerolab.lab.problems import Problem
from zerolab.plan.deepspeed.draft import OFFLOAD_OPTIMIZER, ZERO, Draft
from zerolab.plan.deepspeed.keys import DTYPES
from zerolab.plan.deepspeed.optimizers import optimizer_name
from zerolab.plan.deepspeed.resolving import Resolved
from zerolab.plan.deepspeed.rules import LOW_PRECISION_STATES
from zerolab.training.contract.folder import TENSORBOARD_FOLDER

_DATA_PARALLEL = "zerolab's loop gives each worker its own rows and every layer"
_PLAIN_STEPS = "zerolab's loop feeds, scales and steps the engine itself"
_MEMORY = "zerolab cannot predict the memory that this takes"
_CHECKPOINTS = "zerolab's loop saves and resumes ordinary checkpoints on shared storage"
_PACKAGE = "it needs a package or a variable that zerolab's pods do not have"
_OWN_LOGS = f"zerolab writes the logs itself, to {TENSORBOARD_FOLDER}/ in each submission's folder"

# Each key, the values that leave its feature off, and why no other will do.
_LIMITS: dict[str, tuple[tuple[object, ...], str]] = {
    **dict.fromkeys(
        ("tensor_parallel.autotp_size", "sequence_parallel_size", "pipeline.stages"),
        ((0, 1), _DATA_PARALLEL),
    ),
    "expert_parallel.enabled": ((False,), _DATA_PARALLEL),
    **dict.fromkeys(
        ("hybrid_engine.enabled", "autotuning.enabled", "data_efficiency.enabled"),
        ((False,), _PLAIN_STEPS),
    ),
    "compile.deepcompile": ((False,), "zerolab's loop does not compile the model"),
    "optimizer.params.bias_correction": ((True,), "zerolab's Adam always corrects the bias"),
    "managed_gradient_accumulation": ((True,), _PLAIN_STEPS),
    "gradient_allreduce_op": (("mean",), _PLAIN_STEPS),
    **dict.fromkeys((f"{ZERO}.zenflow", f"{ZERO}.reflow", "weight_quantization"), ((), _MEMORY)),
    f"{OFFLOAD_OPTIMIZER}.ratio": ((1,), _MEMORY),
    **dict.fromkeys(
        (
            *LOW_PRECISION_STATES,
            f"{ZERO}.zero_quantized_weights",
            f"{ZERO}.zero_quantized_nontrainable_weights",
            f"{ZERO}.zero_quantized_gradients",
            f"{OFFLOAD_OPTIMIZER}.super_offload",
            "torch_autocast.enabled",
            "quantization.subchannel.enabled",
            "optimizer.params.amsgrad",
        ),
        ((False,), _MEMORY),
    ),
    **dict.fromkeys(
        ("checkpoint.load_universal", "checkpoint.use_node_local_storage"), ((False,), _CHECKPOINTS)
    ),
    **dict.fromkeys(("checkpoint.writer", "datastates_ckpt"), ((), _CHECKPOINTS)),
    **dict.fromkeys(("wandb.enabled", "comet.enabled"), ((False,), _PACKAGE)),
    "tensorboard.enabled": ((False,), f"a run leaves it out: {_OWN_LOGS}"),
    **dict.fromkeys(("aio.use_gds", "deterministic_mode"), ((False,), _PACKAGE)),
}
# These keep at most Adam's two states for each parameter, so its memory is a bound for them.
_OPTIMIZERS = ("", "adam", "adamw", "adagrad", "lion", "sgd")


def with_own_logs(resolved: Resolved) -> Resolved:
    """DeepSpeed's logs need another package, and would have one rank's loss, scaled."""
    config = dict(resolved.config)
    if not config.pop("tensorboard", {}).get("enabled"):
        return resolved
    note = f"tensorboard: is left out: {_OWN_LOGS}"
    return replace(resolved, config=config, notes=[*resolved.notes, note])


def _cycles_momentum(draft: Draft) -> bool:
    is_cyclic = draft.get("scheduler.type") in ("OneCycle", "OneCycleLR", "CyclicLR")
    return is_cyclic and draft.get("scheduler.params.cycle_momentum", True)


def unsupported_by_loop(config: dict[str, Any]) -> list[Problem]:
    """`config` is a resolved one."""
    draft = Draft(config)
    for path, (off, why) in _LIMITS.items():
        if draft.get(path) not in (None, *off):
            draft.problem(path, f"is valid DeepSpeed, but {why}", "remove it")
    if optimizer_name(draft) not in _OPTIMIZERS:
        draft.problem("optimizer.type", f"is valid DeepSpeed, but {_MEMORY}", "use AdamW")
    if optimizer_name(draft) == "adagrad" and _cycles_momentum(draft):
        message = f"{draft.get('scheduler.type')} cycles a momentum, which Adagrad does not have"
        draft.problem("scheduler.params.cycle_momentum", message, "set it to false")
    if draft.get("scheduler.type") == "ReduceLROnPlateau":
        message = "needs a metric, which zerolab's loop does not give it"
        draft.problem("scheduler.type", message, "use WarmupDecayLR")
    precision = next((half for half in DTYPES if draft.get(f"{half}.enabled")), "fp32")
    path = "data_types.grad_accum_dtype"
    if draft.get(path, precision) not in DTYPES[precision]:
        draft.problem(path, f"is valid DeepSpeed, but {_MEMORY}", "remove it")
    return draft.problems

"""Why each of a run's values is what it is."""

from zerolab.lab.run_schema import Run
from zerolab.models.model import Model
from zerolab.plan.cluster.hardware import Hardware
from zerolab.plan.fit.choosing import Choice
from zerolab.plan.run.batch import GLOBAL_BATCH, MICRO_BATCH_TOKENS
from zerolab.plan.run.precision import usual_precision
from zerolab.plan.run.zero import preset_named

DEFAULT_SEQUENCE_LENGTH = 2048


def reasons(
    written: Run, settled: Run, model: Model, hardware: Hardware, choice: Choice | None
) -> dict[str, str]:
    """By the key in the lab file. `settled` also has what the run's own DeepSpeed file sets."""
    cpu = "a CPU process on each node" if hardware.nodes else "the lab names no nodes or GPUs"
    chosen = "among the fastest that fit" if choice and choice.fits else "the nearest to fitting"
    chosen = chosen if choice else ""
    gpus = "every GPU of its nodes" if hardware.only else "every GPU that the quota allows"
    gpus = "every GPU that your limit allows" if hardware.gpus == hardware.gpu_limit else gpus
    if hardware.is_computer:
        gpus, cpu = "every GPU", "one process, which uses every core"
    derived = {
        "workers": gpus if hardware.gpus else cpu,
        "global_batch": f"{GLOBAL_BATCH}, or the nearest that the workers divide",
        "micro_batch": chosen
        or f"the most that divides the batch, up to {MICRO_BATCH_TOKENS} tokens",
        "sequence_length": f"{DEFAULT_SEQUENCE_LENGTH}, or the model's limit if that is less",
        "zero": chosen or "the default",
        "gradient_checkpointing": chosen or "the default",
        "precision": usual_precision(hardware, model)[1],
    }
    if name := written.deepspeed_config:
        derived["zero"] = f"preset {name}" if preset_named(name) else f"from {name}"
        by_file = [key for key in ("global_batch", "micro_batch") if getattr(settled, key)]
        by_file += ["precision"] * (settled.precision != usual_precision(hardware, model)[0])
        derived |= dict.fromkeys(by_file, f"follows from {name}")
    found = {k: why if getattr(written, k) is None else "as set" for k, why in derived.items()}
    if written.zero and None in (written.zero.stage, written.zero.offload) and choice:
        found["zero"] = f"as set, and else {chosen}"
    return found

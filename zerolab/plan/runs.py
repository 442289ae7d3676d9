"""One run: its workers, batch, ZeRO setting and pods, as a run contract."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from zerolab.lab.models import Model
from zerolab.lab.problems import suggest
from zerolab.lab.schema import Precision, Quota, Run
from zerolab.plan.batch import MICRO_BATCH_TOKENS, ROWS_PER_WORKER, Batch, plan_batch
from zerolab.plan.findings import Findings
from zerolab.plan.nodes import NodePlan
from zerolab.plan.pods import job_total, plan_pods
from zerolab.plan.resources import Resources
from zerolab.plan.zero import PRESETS, Zero, ds_config
from zerolab.training.contract import DATA_SUFFIXES, Contract, ModelSource, RunSpec

DEFAULT_SEQUENCE_LENGTH = 512


@dataclass(frozen=True)
class Hardware:
    """What runs are fitted inside."""

    nodes: list[NodePlan]
    """Those that can take a worker."""
    gpus: int
    quota: Resources | None
    asked: Quota

    @property
    def precision(self) -> tuple[Precision, str]:
        """The default, and why."""
        if not self.gpus:
            return "fp32", "the lab has no GPUs"
        if old := [node.card.name for node in self.nodes if node.card and not node.card.bf16]:
            return "fp16", f"{old[0]} has no bf16"
        return "bf16", "the cards have it" if self.nodes else "taken for cards that are not named"


@dataclass(frozen=True)
class RunPlan:
    zero: Zero
    batch: Batch
    precision: Precision
    contract: Contract
    total: Resources | None
    """What the quota counts for one submission."""
    reasons: dict[str, str]
    """Why each value is what it is, by its key in the lab file."""


def plan_run(
    name: str, run: Run, model: Model, hardware: Hardware, findings: Findings
) -> RunPlan | None:
    path = f"runs.{name}"
    known = len(findings.problems)
    zero = _zero(path, run, findings)
    precision = _precision(path, run, hardware, findings)
    length = _sequence_length(path, run, model, findings)
    _check_data(path, run, findings)

    workers = run.workers or hardware.gpus or len(hardware.nodes) or 1
    if workers > hardware.gpus > 0:
        message = f"{workers} workers need {workers} GPUs, and the quota has {hardware.gpus}"
        findings.problem(f"{path}.workers", message, f"use at most {hardware.gpus}")
        return None
    batch = plan_batch(path, run, workers, length, findings)
    pods = None
    if hardware.quota:
        pods = plan_pods(
            path, run, workers, hardware.nodes, hardware.quota, hardware.asked, findings
        )
    if batch is None or len(findings.problems) > known:
        return None

    config = {
        "train_batch_size": batch.global_batch,
        **ds_config(zero, precision, run, model.hidden_size),
        "train_micro_batch_size_per_gpu": batch.micro_batch,
        "gradient_accumulation_steps": batch.accumulation,
    }
    spec = RunSpec(
        name=name,
        model=ModelSource(name=run.model, kind=model.kind, revision=model.revision),
        data=run.data,
        workers=workers,
        accelerator="gpu" if hardware.gpus else "cpu",
        sequence_length=length,
        epochs=run.epochs or 1,
        steps=run.steps,
        seed=run.seed,
        checkpoint_steps=run.checkpoint_steps,
        pods=pods,
    )
    total = job_total(pods, hardware.gpus > 0) if pods else None
    return RunPlan(zero, batch, precision, Contract(spec, config), total, _reasons(run, hardware))


def _reasons(run: Run, hardware: Hardware) -> dict[str, str]:
    cpu = "a CPU process on each node" if hardware.nodes else "the lab names no nodes or GPUs"
    derived = {
        "workers": "every GPU that the quota allows" if hardware.gpus else cpu,
        "global_batch": f"about {ROWS_PER_WORKER} rows for each worker",
        "micro_batch": f"the most that divides the batch, up to {MICRO_BATCH_TOKENS} tokens",
        "sequence_length": f"{DEFAULT_SEQUENCE_LENGTH}, or the model's limit if that is less",
        "zero": f"preset {run.deepspeed_config}" if run.deepspeed_config else "the default",
        "precision": hardware.precision[1],
    }
    return {key: "as set" if getattr(run, key) else why for key, why in derived.items()}


def _zero(path: str, run: Run, findings: Findings) -> Zero:
    if run.deepspeed_config:
        here = f"{path}.deepspeed_config"
        preset = run.deepspeed_config.removesuffix(".json")
        if run.zero:
            findings.problem(here, "stands in place of zero, which is set too", "keep one")
        if preset not in PRESETS:
            message = (
                f"{run.deepspeed_config} is not a preset, and this release takes no other file"
            )
            findings.problem(here, message, suggest(preset, PRESETS))
        return PRESETS.get(preset, Zero(2))
    stage = run.zero.stage if run.zero else None
    offload = (run.zero and run.zero.offload) or "none"
    if stage is None:
        stage = 3 if offload == "all" else 2
    here = f"{path}.zero.offload"
    if offload == "nvme":
        findings.problem(here, "NVMe offload is not in this release of zerolab", "use all")
    elif offload == "all" and stage < 3:
        message = f"only stage 3 can offload parameters; DeepSpeed would ignore it at stage {stage}"
        findings.problem(here, message, "use stage: 3" + ", or offload: optimizer" * (stage > 0))
    elif offload == "optimizer" and stage == 0:
        findings.problem(here, "stage 0 offloads nothing", "use stage: 2")
    return Zero(stage, offload)


def _precision(path: str, run: Run, hardware: Hardware, findings: Findings) -> Precision:
    default, reason = hardware.precision
    if (run.precision, default) in (("fp16", "fp32"), ("bf16", "fp16")):
        message = f"{run.precision} cannot be used: {reason}"
        findings.problem(f"{path}.precision", message, f"use {default}")
    return run.precision or default


def _sequence_length(path: str, run: Run, model: Model, findings: Findings) -> int:
    limit = model.max_length
    if run.sequence_length and limit and run.sequence_length > limit:
        message = f"{run.sequence_length} is more than the {limit} tokens that {run.model} takes"
        findings.problem(f"{path}.sequence_length", message, f"use at most {limit}")
    return run.sequence_length or min(DEFAULT_SEQUENCE_LENGTH, limit or DEFAULT_SEQUENCE_LENGTH)


def _check_data(path: str, run: Run, findings: Findings) -> None:
    if PurePosixPath(run.data).suffix.lower() not in DATA_SUFFIXES:
        findings.problem(
            f"{path}.data",
            f"the name of {run.data} does not say that it is text or JSON Lines",
            'use a .txt file with a row on each line, or a .jsonl file of {"text": ...} lines',
        )
    if run.steps and run.epochs:
        findings.problem(f"{path}.epochs", "steps sets the run's length already", "keep one")

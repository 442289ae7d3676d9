"""One run: its workers, batch, ZeRO setting and pods, as a run contract."""

import math
from dataclasses import dataclass, replace
from typing import Any

from zerolab.lab.cards import Card
from zerolab.lab.problems import RunPath
from zerolab.lab.schema import Offload, Precision, Run
from zerolab.models.lock import Model
from zerolab.plan.cluster.hardware import Hardware
from zerolab.plan.cluster.queue import time_limit_s
from zerolab.plan.cluster.resources import Resources
from zerolab.plan.findings import Findings
from zerolab.plan.fit.choosing import Candidate, Choice, choose
from zerolab.plan.fit.reasons import DEFAULT_SEQUENCE_LENGTH, reasons
from zerolab.plan.fit.room import Room, room_for, room_on_computer
from zerolab.plan.memory import Setting
from zerolab.plan.run.adapters import check_targets
from zerolab.plan.run.batch import Batch, batch_options, plan_batch
from zerolab.plan.run.data import token_rows
from zerolab.plan.run.job_kinds import check_own_keys, job_for, unsupported
from zerolab.plan.run.options import zero_options
from zerolab.plan.run.own_file import OwnFile
from zerolab.plan.run.pods import MEMORY, has_gpus_for, job_total, place_workers, plan_pods
from zerolab.plan.run.zero import Zero, run_config
from zerolab.training.contract.jobs import Train
from zerolab.training.contract.records import ModelSource, Peaks, Pods
from zerolab.training.contract.settings import TrainSettings
from zerolab.training.contract.spec import Contract

LORA_LEARNING_RATE = 2e-4


@dataclass(frozen=True)
class Request:
    """What a run was planned from, so that it can be planned again with other keys."""

    run: Run
    model: Model
    hardware: Hardware


@dataclass(frozen=True)
class RunPlan:
    zero: Zero
    batch: Batch
    precision: Precision
    contract: Contract
    training: Train
    """The settings for zerolab's loop. A script is planned as if it ran that loop."""
    total: Resources | None
    """What the quota counts for one submission."""
    reasons: dict[str, str]
    """Why each value is what it is, by its key in the lab file."""
    request: Request
    room: Room | None = None
    choice: Choice | None = None
    """None if the model or the quota is not known."""

    @property
    def memory_checked(self) -> bool:
        return bool(self.choice and self.room and _sees_memory(self.room, self.training))


def _sees_memory(room: Room, spec: Train) -> bool:
    return bool(room.card) or spec.accelerator == "cpu"


@dataclass(frozen=True)
class _Case:
    """What is settled before a ZeRO setting is chosen."""

    run: Run
    model: Model
    file: OwnFile | None
    spec: Train

    def config(self, zero: Zero, batch: Batch) -> dict[str, Any]:
        if self.file:
            return self.file.resolved(self.run, batch, self.model.hidden_size).config
        return run_config(zero, self.run, batch, self.model)

    def setting(self, zero: Zero, batch: Batch, card: Card | None = None) -> Setting:
        setting = Setting.from_ds_config(
            self.config(zero, batch),
            ranks=batch.workers,
            sequence_length=self.spec.sequence_length,
            checkpointing=bool(self.run.gradient_checkpointing),
            lora_rank=self.run.lora.rank if self.run.lora else None,
            accelerator="gpu" if self.spec.accelerator == "gpu" else "cpu",
            card_bytes=card.memory_bytes if card else None,
        )
        merges = not self.run.lora or self.run.lora.merge
        setting = replace(setting, token_rows=token_rows(self.run))
        return replace(setting, merges=merges, kept_checkpoints=self.run.keep_checkpoints)


def plan_run(
    path: RunPath,
    run: Run,
    model: Model,
    hardware: Hardware,
    findings: Findings,
    file: OwnFile | None = None,
) -> RunPlan | None:
    """Whether the run fits its memory is left in the plan's `choice`."""
    known, written = len(findings.problems), run
    request = Request(run, model, hardware)
    hardware = hardware.kept_to(path, run.nodes, findings)
    workers = run.workers or hardware.gpus or len(hardware.nodes) or 1
    if run.lora and "learning_rate" not in run.model_fields_set:
        run = Run.model_construct(
            run.model_fields_set, **{**dict(run), "learning_rate": LORA_LEARNING_RATE}
        )
    file = file if run.deepspeed_config else None
    if file:
        run = file.settled(path, run, workers, hardware.precision[0], findings)
    run = run.model_copy(update={"precision": _precision(path, run, written, hardware, findings)})
    zeros = zero_options(path, run, _offloads(hardware), findings)
    spec = _spec(path, run, model, workers, hardware, findings)
    _check_keys(path, run, findings)
    check_own_keys(path, run, findings)
    check_targets(path, run, model, findings)
    if not has_gpus_for(path, workers, hardware, findings):
        return None
    batch = plan_batch(path, run, workers, spec.sequence_length, findings)
    pods = room = None
    placed = hardware.quota and hardware.is_sound
    if hardware.is_computer:
        room = room_on_computer(workers, hardware)
    elif placed and (placement := place_workers(path, run, workers, hardware, findings)):
        pods = plan_pods(path, run, placement, hardware, findings)
        room = room_for(run, placement, hardware)
    if batch and file:
        resolved = file.resolved(run, batch, model.hidden_size)
        file.report(path, resolved.problems + unsupported(run, resolved.config), findings)
        notes = file.examined.notes + resolved.notes
        findings.notes += [path.note(f"{file.name}: {note}") for note in notes]
        if (resolved.config.get("scheduler") or {}).get("type"):
            _refuse_second_schedule(path, run, file, findings)
        left_open: dict[str, object] = {"schedule_follows_run": resolved.total_steps_is_default}
        if "optimizer" not in resolved.config:
            left_open["learning_rate"] = run.learning_rate
        spec = spec.model_copy(update=left_open)
    if batch is None or len(findings.problems) > known:
        return None

    case = _Case(run, model, file, spec)
    if file:
        setting = case.setting(zeros[0], batch)
        zeros = [Zero(setting.stage, setting.offload)]
    if zeros[0].offload == "nvme" and hardware.source != "proxmox" and not hardware.is_computer:
        # Without machines of its own, a lab may be there only for --here.
        report = findings.problem if hardware.source == "ssh" else findings.blocker
        message = "NVMe offload needs a scratch disk, which only a Proxmox VM can have"
        report(path.key("deepspeed_config" if file else "zero.offload"), message, "offload to RAM")
        if len(findings.problems) > known:
            return None
    zero, choice = zeros[0], _choose(case, zeros, batch, room) if room else None
    if choice and room:
        zero, batch = choice.best.zero, choice.best.batch
        pods = pods and _enlarged(pods, choice.best, room)
        spec = _with_choice(spec, choice.best)
    spec = spec.model_copy(update={"pods": pods})
    contract = Contract(job_for(run, spec), case.config(zero, batch))
    total = job_total(pods, hardware.gpus > 0) if pods else None
    assert run.precision
    planned = RunPlan(zero, batch, run.precision, contract, spec, total, {}, request, room, choice)
    checked = choice if planned.memory_checked else None
    return replace(planned, reasons=reasons(written, run, hardware, checked))


def _offloads(hardware: Hardware) -> list[Offload]:
    """On a CPU, offload saves nothing."""
    if not hardware.gpus:
        return ["none"]
    in_ram: list[Offload] = ["none", "optimizer", "all"]
    return [*in_ram, "nvme"] if hardware.source == "proxmox" else in_ram


def _choose(case: _Case, zeros: list[Zero], batch: Batch, room: Room) -> Choice | None:
    if not (shape := case.model.shape):
        return None
    if not _sees_memory(room, case.spec):
        return choose([(zeros[0], case.setting(zeros[0], batch))], [batch], shape, room)
    if not case.run.deepspeed_config:
        zeros = zeros + [replace(zero, lean=True) for zero in zeros if zero.offload != "nvme"]
    asked = case.run.gradient_checkpointing
    kinds = [
        (zero, replace(setting, checkpointing=checkpointing))
        for zero in zeros
        for setting in [case.setting(zero, batch, room.card)]
        for checkpointing in ((False, True) if asked is None else (asked,))
    ]
    batches = [batch] if case.run.micro_batch else batch_options(batch, bool(room.card))
    return choose(kinds, batches, shape, room)


def _enlarged(pods: Pods, candidate: Candidate, room: Room) -> Pods:
    """A run takes more than its share of the memory only if it needs to."""
    needed = math.ceil(candidate.uses["ram"].needed_bytes / MEMORY.step) * MEMORY.step
    size_bytes = max(pods.rank_memory_bytes, min(needed, room.ram_bytes))
    return pods.model_copy(update={"rank_memory_bytes": size_bytes})


def _with_choice(spec: Train, candidate: Candidate) -> Train:
    peaks = Peaks(
        gpu_allocated_bytes=candidate.estimate.gpu_allocated_bytes or None,
        host_bytes=candidate.estimate.host_bytes_per_rank,
    )
    chosen = {"gradient_checkpointing": candidate.setting.checkpointing, "predicted": peaks}
    return spec.model_copy(update=chosen)


def _spec(
    path: RunPath, run: Run, model: Model, workers: int, hardware: Hardware, findings: Findings
) -> Train:
    limit = model.max_length
    as_written = {key: getattr(run, key) for key in TrainSettings.model_fields}
    if lora := run.lora:
        as_written["lora"] = lora.model_copy(update={"alpha": lora.effective_alpha})
    if run.sequence_length and limit and run.sequence_length > limit:
        message = f"{run.sequence_length} is more than the {limit} tokens that {run.model} takes"
        findings.problem(path.key("sequence_length"), message, f"use at most {limit}")
    usual_length = min(DEFAULT_SEQUENCE_LENGTH, limit or DEFAULT_SEQUENCE_LENGTH)
    return Train(
        name=path.name,
        model=ModelSource(name=run.model, kind=model.kind, revision=model.revision),
        data=run.data,
        workers=workers,
        accelerator="gpu" if hardware.gpus else "cpu",
        sequence_length=run.sequence_length or usual_length,
        epochs=run.epochs or 1,
        gradient_checkpointing=bool(run.gradient_checkpointing),
        priority=run.priority,
        max_restarts=run.max_restarts,
        time_limit_s=time_limit_s(path, run, hardware.lab, findings),
        **as_written,
    )


def _precision(
    path: RunPath, run: Run, written: Run, hardware: Hardware, findings: Findings
) -> Precision:
    default, reason = hardware.precision
    if (run.precision, default) in (("fp16", "fp32"), ("bf16", "fp16")):
        message = f"{run.precision} cannot be used: {reason}"
        cards = [node.name for node in hardware.nodes if node.card and node.card.bf16]
        elsewhere = f", or nodes: [{', '.join(cards)}]" if cards and hardware.gpus else ""
        if written.precision:
            findings.problem(path.key("precision"), message, f"use {default}{elsewhere}")
        else:
            fix = f'set bf16.enabled and fp16.enabled to "auto" in {run.deepspeed_config}'
            findings.problem(path.key("deepspeed_config"), message, fix)
    return run.precision or default


def _check_keys(path: RunPath, run: Run, findings: Findings) -> None:
    if run.deepspeed_config and run.zero:
        message = "stands in place of zero, which is set too"
        findings.problem(path.key("deepspeed_config"), message, "keep one")
    if run.steps and run.epochs:
        findings.problem(path.key("epochs"), "steps sets the run's length already", "keep one")


def _refuse_second_schedule(path: RunPath, run: Run, file: OwnFile, findings: Findings) -> None:
    for key, is_set in ("warmup_steps", run.warmup_steps), ("decay", run.decay != "constant"):
        if is_set:
            message = f"the scheduler in {file.name} sets the learning rate's course already"
            findings.problem(path.key(key), message, "remove this key, or that scheduler")

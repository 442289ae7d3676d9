"""One run: its workers, batch, ZeRO setting and pods, as a run contract."""

import math
from dataclasses import dataclass, replace

from zerolab.lab.problems import RunPath
from zerolab.lab.run_schema import Offload, Precision, Run
from zerolab.models.model import Model
from zerolab.plan.cluster.hardware import Hardware
from zerolab.plan.cluster.queue import time_limit_s
from zerolab.plan.cluster.resources import Resources
from zerolab.plan.findings import Findings
from zerolab.plan.fit.case import Case, choose_setting, sees_memory
from zerolab.plan.fit.choosing import Candidate, Choice
from zerolab.plan.fit.fallbacks import fallbacks, peaks_of
from zerolab.plan.fit.reasons import DEFAULT_SEQUENCE_LENGTH, reasons
from zerolab.plan.fit.room import Room, room_for, room_on_computer
from zerolab.plan.run.batch import Batch, plan_batch
from zerolab.plan.run.job_kinds import check_own_keys, job_for, unsupported
from zerolab.plan.run.options import zero_options
from zerolab.plan.run.own_file import OwnFile
from zerolab.plan.run.pods import MEMORY, has_gpus_for, job_total, place_workers, plan_pods
from zerolab.plan.run.precision import settle_precision, usual_precision
from zerolab.plan.run.schedule import check_schedule
from zerolab.plan.run.tuning import check_optimizer, with_defaults
from zerolab.plan.run.zero import Zero
from zerolab.training.contract.jobs import Train
from zerolab.training.contract.records import ModelSource, Pods
from zerolab.training.contract.settings import TrainSettings
from zerolab.training.contract.spec import Contract


@dataclass(frozen=True)
class Request:
    """What a run was planned from, so that it can be planned again with other keys."""

    path: RunPath
    run: Run
    model: Model
    hardware: Hardware
    file: OwnFile | None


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
    case: Case
    room: Room | None = None
    choice: Choice | None = None
    """None if the model or the quota is not known."""

    @property
    def memory_checked(self) -> bool:
        return bool(self.choice and self.room and sees_memory(self.room, self.training))

    @property
    def checked_at_submission(self) -> bool:
        """Whether only the lab can tell what the check needs: its cards, or a model on /shared."""
        if not (self.room and self.contract.run.has_steps and self.request.run.check_memory):
            return False
        is_blind = not sees_memory(self.room, self.training)
        return not self.request.hardware.is_computer and (is_blind or self.request.model.is_on_lab)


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
    request = Request(path, run, model, hardware, file)
    hardware = hardware.kept_to(path, run.nodes, findings)
    workers = run.workers or hardware.gpus or len(hardware.nodes) or 1
    run = with_defaults(run, model)
    file = file if run.deepspeed_config else None
    if file:
        run = file.settled(path, run, workers, usual_precision(hardware, model)[0], findings)
    precision = settle_precision(path, run, written, model, hardware, findings)
    run = run.model_copy(update={"precision": precision})
    zeros = zero_options(path, run, _offloads(run, hardware), findings)
    spec = _spec(path, run, model, workers, hardware, findings)
    _check_keys(path, run, findings)
    check_own_keys(path, run, written, model, findings)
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
        check_schedule(path, run, resolved.config, findings)
        left_open: dict[str, object] = {"schedule_follows_run": resolved.total_steps_is_default}
        if "optimizer" not in resolved.config:
            left_open["learning_rate"] = run.learning_rate
        spec = spec.model_copy(update=left_open)
    elif not file:
        check_schedule(path, run, {}, findings)
    if batch is None or len(findings.problems) > known:
        return None

    case = Case(run, model, file, spec)
    check_optimizer(path, run, case.config(zeros[0], batch), findings)
    if len(findings.problems) > known:
        return None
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
    zero, choice = zeros[0], choose_setting(case, zeros, batch, room) if room else None
    if choice and room:
        zero, batch = choice.best.zero, choice.best.batch
        pods = pods and _enlarged(pods, choice.best, room)
        spec = _with_choice(spec, choice.best)
    spec = spec.model_copy(update={"pods": pods, "sweep": written.combination})
    contract = Contract(job_for(run, spec), case.config(zero, batch))
    total = job_total(pods, hardware.gpus > 0) if pods else None
    planned = RunPlan(
        zero, batch, precision, contract, spec, total, {}, request, case, room, choice
    )
    checked = choice if planned.memory_checked else None
    return replace(planned, reasons=reasons(written, run, model, hardware, checked))


def _offloads(run: Run, hardware: Hardware) -> list[Offload]:
    """On a CPU, offload saves nothing. The 8-bit optimizer has no fast kernel for one."""
    if not hardware.gpus or run.optimizer == "adamw_8bit":
        return ["none"]
    in_ram: list[Offload] = ["none", "optimizer", "all"]
    return [*in_ram, "nvme"] if hardware.source == "proxmox" else in_ram


def with_fallbacks(plan: RunPlan) -> RunPlan:
    """Only for a plan that is kept, since this estimates every candidate."""
    if not (plan.choice and plan.room and plan.contract.run.has_steps):
        return plan
    pods = plan.training.pods
    ram_bytes = pods.rank_memory_bytes if pods else plan.room.ram_bytes
    found = fallbacks(plan.choice, ram_bytes, plan.case.config)
    return replace(plan, contract=plan.contract.with_run(fallbacks=found))


def _enlarged(pods: Pods, candidate: Candidate, room: Room) -> Pods:
    """A run takes more than its share of the memory only if it needs to."""
    needed = math.ceil(candidate.uses["ram"].needed_bytes / MEMORY.step) * MEMORY.step
    size_bytes = max(pods.rank_memory_bytes, min(needed, room.ram_bytes))
    return pods.model_copy(update={"rank_memory_bytes": size_bytes})


def _with_choice(spec: Train, candidate: Candidate) -> Train:
    chosen = {
        "gradient_checkpointing": candidate.setting.checkpointing,
        "checkpointed_layers": candidate.setting.checkpointed_layers,
        "maps_tensors": candidate.estimate.maps_tensors,
        "predicted": peaks_of(candidate),
    }
    return spec.model_copy(update=chosen)


def _spec(
    path: RunPath, run: Run, model: Model, workers: int, hardware: Hardware, findings: Findings
) -> Train:
    limit = model.max_length
    as_written = {key: getattr(run, key) for key in TrainSettings.model_fields}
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


def _check_keys(path: RunPath, run: Run, findings: Findings) -> None:
    if run.deepspeed_config and run.zero:
        message = "stands in place of zero, which is set too"
        findings.problem(path.key("deepspeed_config"), message, "keep one")
    if run.steps and run.epochs:
        findings.problem(path.key("epochs"), "steps sets the run's length already", "keep one")

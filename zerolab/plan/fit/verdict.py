"""What a run's memory and speed come to: a refusal, or notes."""

from zerolab.lab.problems import RunPath
from zerolab.lab.stack import SHARED
from zerolab.models.model import Model
from zerolab.models.shapes import Shape
from zerolab.plan.cluster.hardware import Hardware
from zerolab.plan.findings import Findings
from zerolab.plan.fit.runs import RunPlan
from zerolab.plan.fit.ways_out import Planner, refusal
from zerolab.plan.memory import Setting, nvme_buffers


def judge(
    path: RunPath, run: RunPlan, model: Model, hardware: Hardware, plan: Planner, findings: Findings
) -> None:
    choice, room = run.choice, run.room
    if not run.contract.run.has_steps:
        what = "was checked as for zerolab's own loop" if run.memory_checked else "was not checked"
        findings.notes.append(path.note(f"this is a script, so its memory {what}."))
    elif run.checked_at_submission:
        why = f"only the lab can read {SHARED}" if model.is_on_lab else "the lab names no cards"
        findings.notes.append(path.note(f"memory is checked at submission, since {why}."))
    elif not run.memory_checked and hardware.is_sound:
        why = "the lab's nodes do not name their cards" if room else "the lab has no quota"
        what = "GPU memory" if choice else "memory"
        findings.notes.append(path.note(f"{what} was not checked: {model.why_no_shape or why}."))
    if not (choice and room):
        return
    best = choice.best
    if model.shape and best.setting.parameter_place == "nvme":
        _check_buffers(path, model.shape, best.setting, findings)
    if not choice.fits and hardware.lab.runs[path.name].check_memory:
        findings.problems.append(refusal(path, run, hardware, plan))
    elif not choice.fits:
        findings.notes.append(f"{path} is planned only by check_memory: false. It {best.why_not}.")
    if room.card and room.link_gbps and best.time.exchange_s > best.time.total_s / 2:
        taken = (
            "" if hardware.lab.network.link_gbps else " (if yours differs, set network.link_gbps)"
        )
        remedy = "a larger global_batch" + ", LoRA" * (not run.training.lora)
        findings.notes.append(
            f"{path} will wait for the network for about "
            f"{best.time.exchange_s / best.time.total_s:.0%} of each step, at {room.link_gbps:g} "
            f"Gbit/s{taken}. Try {remedy if run.zero.stage < 2 else 'a faster link'}, or one node "
            "if the run fits there."
        )


def _check_buffers(path: RunPath, shape: Shape, setting: Setting, findings: Findings) -> None:
    """Of a run's own file. DeepSpeed's defaults are too small for most models."""
    least = nvme_buffers(shape, setting)
    for key, given, needed in (
        ("buffer_size", setting.nvme_buffer_size, least.buffer_size),
        ("buffer_count", setting.nvme_buffer_count, least.buffer_count),
    ):
        if given < needed:
            findings.problem(
                path.key("deepspeed_config"),
                f"offload_param.{key} is {given}, and this model needs {needed}",
                f"set it to {needed}"
                + ", or need fewer with stage3_max_reuse_distance: 0" * (key == "buffer_count"),
            )

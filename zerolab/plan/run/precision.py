"""The precision of a run, which follows from its cards and its model."""

from zerolab.lab.problems import RunPath
from zerolab.lab.run_schema import Precision, Run
from zerolab.models.model import Model
from zerolab.plan.cluster.hardware import Hardware
from zerolab.plan.findings import Findings


def usual_precision(hardware: Hardware, model: Model) -> tuple[Precision, str]:
    """The default, and why."""
    precision, reason = hardware.precision
    if precision == "fp16" and model.overflows_fp16:
        return "fp32", f"{reason}, and {model.config['model_type']} models overflow in fp16"
    return precision, reason


def settle_precision(
    path: RunPath, run: Run, written: Run, model: Model, hardware: Hardware, findings: Findings
) -> Precision:
    """`run` also has what its own DeepSpeed file sets."""
    best, reason = hardware.precision
    usual = usual_precision(hardware, model)[0]
    if (run.precision, best) in (("fp16", "fp32"), ("bf16", "fp16")):
        message = f"{run.precision} cannot be used: {reason}"
        cards = [node.name for node in hardware.nodes if node.card and node.card.bf16]
        elsewhere = f", or nodes: [{', '.join(cards)}]" if cards and hardware.gpus else ""
        if written.precision:
            findings.problem(path.key("precision"), message, f"use {usual}{elsewhere}")
        else:
            fix = f'set bf16.enabled and fp16.enabled to "auto" in {run.deepspeed_config}'
            findings.problem(path.key("deepspeed_config"), message, fix)
    elif run.precision == "fp16" and model.overflows_fp16:
        family = model.config["model_type"]
        findings.notes.append(path.note(f"{family} models overflow in fp16; {usual} is safe."))
    return run.precision or usual

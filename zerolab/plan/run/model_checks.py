"""Whether zerolab's loop can train a run's model as the run asks."""

from zerolab.lab.problems import RunPath, suggest
from zerolab.lab.run_schema import Run
from zerolab.models.model import Model
from zerolab.models.shapes import Shape
from zerolab.plan.findings import Findings


def or_park(path: RunPath) -> str:
    return "\nor park the run with `enabled: false`" * path.in_lab_file


def check_model(path: RunPath, run: Run, model: Model, findings: Findings) -> None:
    key, refusal, shape = path.key("model"), model.refusal, model.shape
    if refusal and run.check_memory:
        if refusal.is_certain:
            message, fix = f"{run.model} cannot be trained", refusal.fix
        else:
            message = f"the memory that {run.model} takes cannot be known"
            fix = f"{refusal.fix}\nor train it unchecked, with `check_memory: false`"
        findings.problem(key, f"{message}: {refusal.reason}", fix + or_park(path))
    if not shape:
        return
    size = model.tokenizer and model.tokenizer.size
    if size and size > shape.vocabulary:
        findings.problem(
            key,
            f"the tokenizer of {run.model} has {size} tokens, and vocab_size is {shape.vocabulary}",
            f"use the model's own tokenizer, or for random weights set vocab_size: {size} in its "
            f"config{or_park(path)}",
        )
    lacks_template = model.tokenizer and not (
        model.tokenizer.has_chat_template or run.chat_template
    )
    if run.data_format == "chat" and lacks_template:
        findings.problem(
            path.key("data_format"),
            f"is chat, and {run.model} has no chat template",
            "set `chat_template: chatml`, or use an instruct model",
        )
    if run.gradient_checkpointing and not shape.can_checkpoint:
        message = f"{shape.family} models do not support it"
        findings.problem(path.key("gradient_checkpointing"), message, "remove it")
    if run.lora:
        _check_adapters(path, run, shape, findings)


def _check_adapters(path: RunPath, run: Run, shape: Shape, findings: Findings) -> None:
    assert run.lora
    if not shape.lora_names:
        findings.problem(path.key("lora"), f"{run.model} has no linear layers", "remove it")
        return
    for target in run.lora.target_modules:
        if (name := target.rpartition(".")[2]) in shape.lora_names:
            continue
        fix = suggest(name, shape.lora_names)
        if target == "all-linear":
            fix = "remove target_modules: every linear layer is the default"
        message = f"{run.model} has no layer {target} that takes an adapter"
        findings.problem(path.key("lora.target_modules"), message, fix)
    if shape.experts_per_token:
        frozen = f"the experts of {run.model} take no adapters, and stay frozen."
        findings.notes.append(path.note(frozen))

"""What a run's method, adapters, optimizer and use of its held-out loss ask of its other keys."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from zerolab.lab.problems import RunPath
from zerolab.lab.run_schema import Run
from zerolab.models.model import Model
from zerolab.plan.findings import Findings
from zerolab.plan.memory import Setting
from zerolab.plan.run.model_checks import or_park

_PREFERENCE_LEARNING_RATE = 1e-6
_LORA_LEARNING_RATES = {True: 2e-4, False: 1e-5}
"""By whether the method is `sft`."""
_WARMUP_RATIO = 0.05

_Fault = tuple[str, str, str]
"""A key, the message and the fix."""


def with_defaults(run: Run, model: Model) -> Run:
    """Those that follow from other keys. They still count as not written."""
    written, is_sft = run.model_fields_set, run.method == "sft"
    derived: dict[str, Any] = {"keep_best": bool(run.early_stopping)}
    if run.lora:
        derived["learning_rate"] = _LORA_LEARNING_RATES[is_sft]
    elif not is_sft:
        derived["learning_rate"] = _PREFERENCE_LEARNING_RATE
    if "warmup_steps" not in written:
        derived["warmup_ratio"] = _WARMUP_RATIO
    keys = dict(run) | {key: value for key, value in derived.items() if key not in written}
    if run.lora:
        lora = run.lora.model_copy(update=model.adapter)
        keys["lora"] = lora.model_copy(update={"alpha": lora.effective_alpha})
        keys["quantization"] = "nf4" if model.in_4_bits else run.quantization
    return Run.model_construct(written, **keys)


def tuned(setting: Setting, run: Run, model: Model) -> Setting:
    """With what these keys change of a run's memory."""
    published = model.in_4_bits if run.quantization else {}
    return replace(
        setting,
        method=run.method,
        quantization=run.quantization,
        nested_scales=not published or bool(published.get("bnb_4bit_use_double_quant")),
        spared_parameters=_spared_parameters(model, published),
        dora=bool(run.lora and run.lora.dora),
        eight_bit_adam=run.optimizer == "adamw_8bit",
    )


def _spared_parameters(model: Model, published: dict[str, Any]) -> int:
    """At most. Unsloth's models leave some attentions, MLPs or single matrices wide."""
    if not (shape := model.shape):
        return 0
    names = map(str, published.get("llm_int8_skip_modules") or ())
    parts = [found[1] for name in names if (found := re.search(r"layers\.\d+(.*)", name))]
    matrices = sum(part.count(".") > 1 for part in parts)
    spared = matrices * shape.largest_linear_tensor
    spared += (len(parts) - matrices) * shape.layer_parameters
    return min(spared, sum(shape.linear_tensors))


def check_tuning(path: RunPath, run: Run, written: Run, model: Model, findings: Findings) -> None:
    faults = (*_method_faults(run), *_lora_faults(written, model), *_held_out_faults(run))
    for key, message, fix in faults:
        findings.problem(path.key(key), message, fix + or_park(path) * (key == "model"))
    if run.method != "sft" and run.lora and run.lora.dropout:
        findings.notes.append(path.note(f"{run.method} trains without dropout, also LoRA's."))
    if run.quantization and model.shape and model.shape.experts_per_token:
        findings.notes.append(path.note(f"the experts of {run.model} are not quantised."))


def _method_faults(run: Run) -> Iterator[_Fault]:
    method, written = run.method, run.model_fields_set
    if "beta" in written and method == "sft":
        yield "beta", "is for learning from preferences", "set method: dpo, or remove it"
    if "undesirable_weight" in written and method != "kto":
        yield "undesirable_weight", f"is for kto, and the method is {method}", "remove it"
    if method == "sft":
        return
    if run.long_rows == "split":
        yield "long_rows", f"{method} judges whole answers, so none can be split", "use drop or cut"
    if run.data_format == "text":
        yield "data_format", f"{method} needs prompts and answers, not plain text", "remove it"
    if method == "kto" and run.global_batch == 1:
        message = "kto holds each answer against the others of its step, so 1 is too few"
        yield "global_batch", message, "use at least 2, and better 16"


def _lora_faults(run: Run, model: Model) -> Iterator[_Fault]:
    if not (lora := run.lora):
        if model.in_4_bits:
            fix = "add `lora: true`, or use the model that it was made from"
            yield "model", f"{run.model} is in 4 bits, which only QLoRA can train", fix
        elif run.quantization:
            yield "quantization", "4-bit weights stay frozen, so it needs lora", "add `lora: true`"
        return
    for key, value in model.adapter.items():
        if key in lora.model_fields_set and getattr(lora, key) != value:
            message = f"is {getattr(lora, key)}, and {lora.adapter} has {value}"
            yield (
                f"lora.{key}",
                message.replace("True", "true").replace("False", "false"),
                "remove it",
            )
    if lora.adapter and lora.target_modules:
        yield "lora.target_modules", f"{lora.adapter} has its layers already", "remove it"


def _held_out_faults(run: Run) -> Iterator[_Fault]:
    if run.eval_data or run.eval_fraction:
        return
    for key in ("eval_steps", "keep_best", "early_stopping"):
        if key in run.model_fields_set and getattr(run, key):
            yield key, "no rows are held out", "set eval_fraction or eval_data too"


def check_optimizer(path: RunPath, run: Run, ds_config: dict[str, Any], findings: Findings) -> None:
    if run.optimizer != "adamw_8bit":
        return
    named = (ds_config.get("optimizer") or {}).get("type") or "AdamW"
    offload = (ds_config.get("zero_optimization") or {}).get("offload_optimizer") or {}
    if named.lower() not in ("adam", "adamw"):
        message = f"is adamw_8bit, and {run.deepspeed_config} names {named}"
        findings.problem(path.key("optimizer"), message, "remove either")
    elif offload.get("device", "none") != "none":
        message = "adamw_8bit keeps its state on the card, and the run offloads it"
        findings.problem(path.key("optimizer"), message, "remove it, or the offload")

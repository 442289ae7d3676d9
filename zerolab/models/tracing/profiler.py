"""Traces a model through zerolab's own forward pass, for each kind of device and of tuning."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from zerolab.models.families import MAX_LAYERS
from zerolab.models.shapes import DEVICES, Profile, Profiled, Refusal, Shape, Trace, trace_name
from zerolab.models.tracing import hollow_model
from zerolab.models.tracing.gpu_attention import attention_of
from zerolab.models.tracing.parameters import shape_of
from zerolab.models.tracing.passes import Pass, trace_pass
from zerolab.training.engine.objective import Objective
from zerolab.training.errors import UntrainableError
from zerolab.training.kernels.checks import UnfitError
from zerolab.training.kernels.losses import SlicedLoss
from zerolab.training.model import architecture

# No layer is this wide, so a weight's gradient can be told from an activation by its shape.
_LENGTHS = (127, 509, 2039, 8191)
# A model that loops over its tokens is traced only at the lengths that stay near this.
_MOST_OPERATIONS = 3000
# Which no config states.
_DELTA_RULE_CHUNK = 64
_HEAD_OPERATIONS = {
    "view",
    "_unsafe_view",
    "_to_copy",
    "clone",
    "mm",
    "addmm",
    "bmm",
    "arange",
    "add",
    "add_",
}
_CAP_OPERATIONS = {"div", "tanh", "mul"}
_MIXING_OPERATIONS = {"convolution"}
_CHECK_CONFIG = "mend its config.json, or copy that afresh"

Kinds = dict[str, list[str]]


def profile(written: Mapping[str, Any]) -> Profiled:
    """Code that comes with a model is never run."""
    family = written.get("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        reason = f"transformers {transformers.__version__} has no {family} models"
        fix = "use another model, or train this one with a `script` of your own"
        return Profiled(refusal=Refusal(reason, fix))
    try:
        config = _parsed(written)
        if (getattr(config.get_text_config(), "num_hidden_layers", 0) or 0) > MAX_LAYERS:
            raise ValueError(f"it has more than {MAX_LAYERS:,} layers")
        model = hollow_model.on_meta(config, torch.bfloat16)
        shape = shape_of(family, model)
    except UntrainableError as error:
        return Profiled(refusal=Refusal(error.reason, error.fix))
    except Exception as error:  # each architecture has its own ways to refuse a config
        reason = f"transformers cannot build this {family} model: {_cause(error, written)}"
        return Profiled(refusal=Refusal(reason, _CHECK_CONFIG))
    kinds = hollow_model.layer_kinds(model)
    try:
        try:
            traced = _trace(config, kinds, shape)
        except Exception:  # a layer needs what one that was passed over would have given it
            traced = _trace(config, {n: [n] for names in kinds.values() for n in names}, shape)
    except Exception as error:
        reason = f"a pass of text through this {family} model fails: {_cause(error, written)}"
        return Profiled(refusal=Refusal(reason, "check its config.json", is_certain=False))
    traced = replace(traced, can_checkpoint=architecture.can_checkpoint(model))
    return Profiled(shape=replace(shape, profile=traced))


def _parsed(written: Mapping[str, Any]) -> Any:
    """By way of a file, as the loop reads it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(written))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _cause(error: Exception, written: Mapping[str, Any]) -> str:
    if isinstance(error, KeyError):
        for key, value in _leaves(written):
            if value == error.args[0] and key != "model_type":
                return f"{key} is {value!r}, which it does not know"
    return " ".join(str(error).split())[:300] or type(error).__name__


def _leaves(config: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield from (
            _leaves(value, f"{path}{key}.") if isinstance(value, dict) else [(path + key, value)]
        )


def _trace(config: Any, kinds: Kinds, shape: Shape) -> Profile:
    limit = architecture.position_limit(config) or _LENGTHS[-1] + 1
    lengths = [length for length in _LENGTHS if length < limit]
    lengths = lengths if lengths[1:] else [max(2, limit // 2 - 1), limit - 1]
    traces, paths = {}, None
    for width, dtype in (2, torch.bfloat16), (4, torch.float32):
        for lora in False, True:
            if lora and not shape.lora_width:
                continue
            objective = Objective(hollow_model.hollow_model(config, dtype, lora, kinds))
            paths = paths or _fast_paths(objective, kinds, lengths[0], limit)
            objective.sliced = SlicedLoss() if paths.sliced_loss else None
            objective.set_packing(paths.packs)
            trace = None
            for device, has_flash in DEVICES[width].items():
                if not trace or trace.attention:  # or the device makes no difference
                    with attention_of(has_flash) as used:
                        rows = [each.row for each in _passes(objective, kinds, lengths)]
                    trace = Trace(tuple(sorted(used)), tuple(rows))
                traces[trace_name(device, width, lora)] = trace
    assert paths
    return replace(paths, traces=traces, chunk_tokens=_chunk_tokens(config.get_text_config()))


def _chunk_tokens(config: Any) -> int:
    stated = getattr(config, "mamba_chunk_size", None) or getattr(config, "chunk_size", None)
    is_linear = "linear_attention" in (getattr(config, "layer_types", None) or ())
    return max(1, stated or _DELTA_RULE_CHUNK * is_linear)


def _passes(objective: Objective, kinds: Kinds, lengths: list[int]) -> Iterator[Pass]:
    counts = []
    for length in lengths:
        yield (found := trace_pass(objective, kinds, length))
        counts.append(found.operations.total())
        if counts[1:] and counts[-1] - counts[-2] > _MOST_OPERATIONS:
            return


def _fast_paths(objective: Objective, kinds: Kinds, length: int, limit: int) -> Profile:
    """What the loop's checks will find. They compare values; this looks at the operations."""
    plain = trace_pass(objective, kinds, length)
    is_capped = getattr(objective.text_config, "final_logit_softcapping", None)
    slices = plain.after_decoder <= _HEAD_OPERATIONS | (_CAP_OPERATIONS if is_capped else set())
    packs = (
        objective.model.is_backend_compatible() and not _MIXING_OPERATIONS & plain.operations.keys()
    )
    try:
        objective.require_plain_head()
    except UnfitError:
        slices = False
    if packs:
        try:
            objective.set_packing(True)
            trace_pass(objective, kinds, length)
            objective.require_plain_masks(limit)
            packs = bool(objective.attention_kinds)
        except Exception:  # as in the loop, whatever fails here only rules out packing
            packs = False
    return Profile(
        packs=packs, sliced_loss=slices, can_checkpoint=False, calls=plain.calls, traces={}
    )

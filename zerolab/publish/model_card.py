"""A model card of what a submission has recorded. It names no path and no row of the data."""

import posixpath
import re

import yaml

from zerolab.jobs.checkpoint_export import exported_step
from zerolab.jobs.submissions import State
from zerolab.report.settings import settings
from zerolab.training.contract.folder import ADAPTER_FOLDER
from zerolab.training.contract.spec import TrainContract
from zerolab.training.data.hub_names import hub_name

_SETTINGS = (
    *("Method", "LoRA", "Quantization", "Optimizer", "Learning rate", "Schedule", "Global batch"),
    *("Sequence length", "Precision", "Seed"),
)


def model_card(name: str, state: State, contract: TrainContract) -> str:
    run, is_adapter = contract.run, state.export == ADAPTER_FOLDER
    paths = [entry.path for entry in run.inputs.data]
    on_hub = {path: found.repository for path in paths if (found := hub_name(path))}
    metadata = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "base_model": run.model.name if run.model.kind == "hub" else None,
        "datasets": list(dict.fromkeys(on_hub.values())),
        "tags": ["zerolab", run.method],
    }
    bases = {
        "hub": f"{run.model.name} at {run.model.revision}",
        "folder": "a local model",
        "config": "random weights",
    }
    step, used = exported_step(state), settings(contract)
    rows = {
        "Base": bases[run.model.kind] + ", with an earlier adapter" * bool(run.inputs.adapter),
        "Data": ", ".join(on_hub.get(path) or posixpath.basename(path) for path in paths),
        "Steps": f"{step:,} of {state.last.get('total_steps', step):,}",
        **{key: used[key] for key in _SETTINGS if key in used},
        **{
            f"Held-out loss {when}": f"{state.held_out[at]:.4f}"
            for when, at in (("before training", 0), ("at this step", step))
            if at in state.held_out
        },
    }
    kind = "A PEFT adapter" if is_adapter else "A language model"
    merged = ", with its LoRA adapter merged in" * bool(run.lora and not is_adapter)
    lines = [
        f"---\n{yaml.safe_dump({key: value for key, value in metadata.items() if value})}---",
        f"\n# {_text(name.rpartition('/')[2])}\n",
        f"{kind} trained with zerolab{merged}. The licences of its base and its data apply.\n",
        "| | |\n| --- | --- |",
        *(f"| {key} | {_text(value)} |" for key, value in rows.items()),
    ]
    return "\n".join(lines) + "\n"


def _text(value: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", value)

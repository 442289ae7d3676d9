"""The layers that LoRA can adapt, for the families whose layers are known by name."""

from zerolab.lab.problems import RunPath, suggest
from zerolab.lab.schema import Run
from zerolab.models.lock import Model
from zerolab.models.shapes import Shape
from zerolab.plan.findings import Findings


def check_targets(path: RunPath, run: Run, model: Model, findings: Findings) -> None:
    """Any other model's are checked once it is loaded."""
    if not (run.lora and model.shape) or model.shape.style == "other":
        return
    layers = _layers(model.shape)
    for target in run.lora.target_modules:
        name = target.rpartition(".")[2]
        if name in layers:
            continue
        fix = suggest(name, layers)
        if target == "all-linear":
            fix = "remove target_modules: every linear layer is the default"
        message = f"{run.model} has no layer {target} that takes an adapter"
        findings.problem(path.key("lora.target_modules"), message, fix)


def _layers(shape: Shape) -> list[str]:
    if shape.style == "gpt2":
        return ["c_attn", "c_proj", "c_fc"]
    # Experts are not linear layers, so a model may have none beyond those of its attention.
    attention = 4 * shape.hidden_size + 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    has_mlp = shape.lora_width > shape.layers * attention
    return [
        "q_proj",
        "k_proj",
        "v_proj",
        "o_proj",
        *["gate_proj", "up_proj", "down_proj"] * has_mlp,
    ]

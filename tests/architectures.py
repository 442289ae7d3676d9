"""Plans a tiny model of any type, and holds what its runs leave against plain transformers."""

import json

import peft
import pytest
import torch
import transformers
from labs import plan_of
from reference import lines_in
from safetensors.torch import load_file
from tiny_models import LETTERS, plain_model, tiny_config, write_model
from traced import tracing_here

from zerolab.training.contract.records import Submission

ROWS = [LETTERS[3:23], LETTERS[30:41]]
PROCESSOR = "preprocessor_config.json"
_KEYS = {"data": "rows.jsonl", "global_batch": 2, "sequence_length": 24, "steps": 1}
_KEYS |= {"learning_rate": 0.01, "gradient_clipping": 0}
_RUNS = ("full", "lora", "qlora")
_TOWERS = ("vis", "audio", "multi_modal_projector", "vqmodel", "image")


def write_base(work, family):
    """Returns why plain transformers cannot train it, if so. Only the config is written then."""
    (work / "rows.jsonl").write_text("".join(f'{{"text": "{row}"}}\n' for row in ROWS))
    keys = {"model_type": family}
    try:
        model = plain_model(keys := tiny_config(family))
        _plain_step(model)
    except Exception as error:
        (work / "base").mkdir()
        (work / "base/config.json").write_text(json.dumps(keys))
        return repr(error)
    (write_model(work / "base", model) / PROCESSOR).write_text('{"size": 8}')
    return ""


def _plain_step(model):
    """The mean loss of ROWS, and the norm of its gradients."""
    rows = [torch.tensor([*(LETTERS.index(letter) + 2 for letter in row), 1]) for row in ROWS]
    logits = [model.train()(input_ids=row[None], use_cache=False).logits[0, :-1] for row in rows]
    loss = torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat([r[1:] for r in rows]))
    loss.backward()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return loss.item(), torch.nn.utils.get_total_norm(gradients).item()


def plan_runs(work, workers):
    """Full tuning at stage 3, with checkpointing where the model has it, QLoRA likewise, and LoRA.

    Raises InvalidLabError if the model is refused.
    """

    def plan(**runs):
        keys = {"model": "./base", "workers": workers, **_KEYS}
        lab = {"kubeconfig": "k", "runs": {name: keys | run for name, run in runs.items()}}
        return plan_of(work, lab).runs

    with tracing_here():
        shape = plan(any={})["any"].request.model.shape
        full = {"zero": {"stage": 3}, "gradient_checkpointing": shape.can_checkpoint}
        lora = {"zero": {"stage": 2}, "lora": {"rank": 2}}
        runs = plan(full=full, lora=lora, qlora=lora | full | {"quantization": "nf4"})
    for name, run in runs.items():
        paths = {"data_path": str(work / "rows.jsonl"), "model_path": str(work / "base")}
        submission = Submission(id=name, folder=str(work / name), **paths)
        run.contract.with_run(submission=submission).write(work / name)
    return shape, [work / name for name in runs]


def _load(folder):
    [name] = json.loads((folder / "config.json").read_bytes())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model


def _logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.arange(2, 22)[None], use_cache=False).logits


def assert_trained_and_whole(work):
    base, tensors = _load(work / "base"), load_file(work / "base/model.safetensors")
    before = _logits(base)
    loss, norm = _plain_step(base)
    [full], [lora], [qlora] = (lines_in(work / name / "metrics.jsonl") for name in _RUNS)
    assert [full["loss"], lora["loss"]] == pytest.approx([loss, loss], rel=1e-4)
    assert full["grad_norm"] == pytest.approx(norm, rel=2e-3)
    assert qlora["loss"] == pytest.approx(loss, rel=0.05)
    assert qlora["grad_norm"] == pytest.approx(lora["grad_norm"], rel=0.5)
    for name in _RUNS:
        exported = load_file(work / name / "model/model.safetensors")
        assert exported.keys() == tensors.keys()
        towers = [key for key in tensors if any(word in key for word in _TOWERS)]
        assert all(torch.equal(exported[key], tensors[key]) for key in towers)
        assert (work / name / "model" / PROCESSOR).read_text() == '{"size": 8}'
        tuned = _load(work / name / "model")
        assert type(tuned) is type(base)
        assert (_logits(tuned) - before).abs().max() > 1e-4
        if name != "full":
            adapted = peft.PeftModel.from_pretrained(_load(work / "base"), work / name / "adapter")
            torch.testing.assert_close(_logits(adapted), _logits(tuned), atol=2e-4, rtol=1e-3)


def fast_paths_of(shape):
    """As the loop's log names them."""
    found = shape.profile
    paths = ["packing"] * (not found or found.packs)
    return ", ".join(paths + ["sliced loss"] * (not found or found.sliced_loss)) or "none"


def without_lora(log):
    """Fused LoRA goes by the stage, and not by the model's profile."""
    return log.replace(", fused LoRA", "").replace(": fused LoRA", ": none")

"""Optimizers. DeepSpeed parses any name and any `params`, and fails when training starts."""

import difflib

from zerolab.lab.problems import either
from zerolab.plan.deepspeed import spelling
from zerolab.plan.deepspeed.draft import OFFLOAD_OPTIMIZER, Draft, shown
from zerolab.plan.deepspeed.keys import OFF, ON
from zerolab.plan.deepspeed.kinds import Beta, Block, Flag, Kind, Real, Several, Text

COMMON: dict[str, Kind | Block] = {
    "lr": Real(),
    "betas": Several(None, Beta(), 2),
    "eps": Real(),
    "weight_decay": Real(),
}
_ADAM = {
    **COMMON,
    **dict.fromkeys(("torch_adam", "amsgrad"), OFF),
    **dict.fromkeys(("adam_w_mode", "fp32_optimizer_states"), ON),
}
_TORCH_FLAGS = dict.fromkeys(("fused", "foreach", "maximize", "differentiable"), Flag())
TORCH_ADAM = {**_ADAM, **_TORCH_FLAGS, "capturable": OFF}
CPU_ADAM = {**_ADAM, "bias_correction": ON}
FUSED_ADAM = {**CPU_ADAM, "set_grad_none": ON}
LAMB = {
    **COMMON,
    **dict.fromkeys(("eps_inside_sqrt", "amsgrad"), OFF),
    "bias_correction": ON,
    "max_coeff": Real(10.0),
    "min_coeff": Real(0.01),
}
_LION = {key: kind for key, kind in COMMON.items() if key != "eps"}
FUSED_LION = {**_LION, "set_grad_none": ON}
CPU_LION = {**_LION, "fp32_optimizer_states": ON}
_PLAIN: dict[str, Kind | Block] = dict.fromkeys(("lr", "weight_decay"), Real())
SGD = {**_PLAIN, **_TORCH_FLAGS, "momentum": Real(0.0), "dampening": Real(0.0), "nesterov": OFF}
TORCH_ADAGRAD = {
    **_PLAIN,
    **_TORCH_FLAGS,
    **dict.fromkeys(("eps", "lr_decay", "initial_accumulator_value"), Real()),
}
CPU_ADAGRAD = {**_PLAIN, "eps": Real(), "amsgrad": OFF, "fp32_optimizer_states": ON}

# DeepSpeed takes its own names in any case, and looks the others up in torch.optim as written.
OWN_OPTIMIZERS = ("Adam", "AdamW", "Adagrad", "Lamb", "Lion", "Muon", "MuAdam", "MuAdamW", "MuSGD")
TORCH_OPTIMIZERS = (
    *("ASGD", "Adadelta", "Adafactor", "Adamax", "LBFGS", "NAdam", "RAdam", "RMSprop", "Rprop"),
    *("SGD", "SparseAdam"),
)
TESTED_WITH_ZERO = ("adam", "adamw", "adagrad", "lion", "muon")
_REMOVED = {"onebitadam": "Adam", "zerooneadam": "Adam", "onebitlamb": "Lamb"}


def optimizer_name(draft: Draft) -> str:
    """In lower case, and empty if the file names none."""
    return str(draft.get("optimizer.type") or "").lower()


def optimizer_block(draft: Draft) -> Block:
    """`params` are a constructor's arguments, and which constructor depends on the offload."""
    name, offloaded = optimizer_name(draft), draft.device(OFFLOAD_OPTIMIZER)
    params = Block(COMMON, partial=True)
    if name in _REMOVED:
        draft.problem(
            "optimizer.type",
            f"{draft.get('optimizer.type')} was removed from DeepSpeed",
            f"use {_REMOVED[name]}, without freeze_step, cuda_aware and comm_backend_name",
        )
    elif name in ("adam", "adamw"):
        torch = str(draft.get("optimizer.params.torch_adam")).lower() in ("true", "1")
        params = Block(TORCH_ADAM if torch else CPU_ADAM if offloaded else FUSED_ADAM)
    elif name == "lamb":
        params = Block(LAMB)
    elif name == "lion":
        params = Block(CPU_LION if offloaded else FUSED_LION)
    elif name == "adagrad":
        params = Block(CPU_ADAGRAD if offloaded else TORCH_ADAGRAD)
    elif draft.get("optimizer.type") == "SGD":
        params = Block(SGD)
    elif name not in map(str.lower, OWN_OPTIMIZERS):
        check_type(draft, "optimizer", (*OWN_OPTIMIZERS, *TORCH_OPTIMIZERS), "AdamW")
    return Block({"type": Text(), "params": params, "legacy_fusion": OFF}, strict=False)


def check_type(draft: Draft, block: str, names: tuple[str, ...], usual: str) -> None:
    content, name = draft.get(block), draft.get(f"{block}.type")
    if not content or not isinstance(content, dict) or name in names:
        return
    if name is None and spelling.mistyped("type", content):
        return  # reported as a stray key
    if name is None:
        message = f"is missing, so DeepSpeed would ignore the {block} block"
        draft.problem(f"{block}.type", message, f'add "type": "{usual}"')
    elif isinstance(name, str):
        spelt = {known.lower(): known for known in names}
        close = difflib.get_close_matches(name.lower(), spelt, n=1, cutoff=0.7)
        fix = f"did you mean {spelt[close[0]]}?" if close else f"use {either(names[:5])}"
        draft.problem(f"{block}.type", f"DeepSpeed has no {block} {shown(name)}", fix)

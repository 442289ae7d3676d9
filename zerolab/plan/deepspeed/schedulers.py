"""Schedulers. DeepSpeed parses any name and any `params`, and fails when training starts."""

from zerolab.plan.deepspeed.draft import LEARNING_RATE, PEAK_RATE, Draft
from zerolab.plan.deepspeed.keys import OFF, ON, POSITIVE
from zerolab.plan.deepspeed.kinds import (
    Beta,
    Block,
    Choice,
    Kind,
    Real,
    Several,
    Text,
    Unquoted,
    Whole,
)
from zerolab.plan.deepspeed.optimizers import check_type

_LAST = {"last_batch_iteration": Whole(-1, least=-1)}
_WARMUP = {
    **_LAST,
    "warmup_num_steps": Whole(1000, least=1),
    "warmup_type": Choice("log", ("log", "linear")),
}
_RATES = {"warmup_min_lr": Real(0.0), "warmup_max_lr": Real()}
OWN_SCHEDULERS: dict[str, dict[str, Kind]] = {
    "WarmupLR": {**_WARMUP, **_RATES},
    "WarmupDecayLR": {**_WARMUP, **_RATES, "total_num_steps": POSITIVE},
    "WarmupCosineLR": {
        **_WARMUP,
        "total_num_steps": POSITIVE,
        "warmup_min_ratio": Real(0.0),
        "cos_min_ratio": Real(0.0001),
    },
    "OneCycle": {
        **_LAST,
        **dict.fromkeys(("cycle_min_lr", "cycle_max_lr"), Real()),
        **dict.fromkeys(("decay_lr_rate", "decay_mom_rate"), Real(0.0)),
        **dict.fromkeys(("cycle_first_stair_count", "decay_step_size"), Whole(0)),
        "cycle_second_stair_count": Whole(),
        "cycle_second_step_size": Whole(least=1),
        "cycle_first_step_size": Whole(2000, least=1),
        "cycle_momentum": ON,
        "cycle_min_mom": Beta(0.8),
        "cycle_max_mom": Beta(0.9),
    },
    "LRRangeTest": {
        **_LAST,
        "lr_range_test_min_lr": Real(0.001),
        "lr_range_test_step_size": Whole(2000, least=1),
        "lr_range_test_step_rate": Real(1.0),
        "lr_range_test_staircase": OFF,
    },
}
_EPOCH = {"last_epoch": Whole(-1, least=-1, most=-1)}  # any other needs a state to go on from
_STEPS = Whole(least=1)
_SHARE = Real(most=1)
_MOMENTUM = {"cycle_momentum": ON, **dict.fromkeys(("base_momentum", "max_momentum"), Beta())}
# Those of torch.optim.lr_scheduler whose arguments JSON can hold.
_TORCH_SCHEDULERS: dict[str, dict[str, Kind]] = {
    "ConstantLR": {"factor": _SHARE, "total_iters": Whole()},
    "CosineAnnealingLR": {"T_max": _STEPS, "eta_min": Real()},
    "CosineAnnealingWarmRestarts": {"T_0": _STEPS, "T_mult": _STEPS, "eta_min": Real()},
    "CyclicLR": {
        **_MOMENTUM,
        **dict.fromkeys(("base_lr", "max_lr", "gamma"), Real()),
        **dict.fromkeys(("step_size_up", "step_size_down"), _STEPS),
        "mode": Choice(None, ("triangular", "triangular2", "exp_range")),
        "scale_mode": Choice(None, ("cycle", "iterations")),
    },
    "ExponentialLR": {"gamma": Real()},
    "LinearLR": {
        "start_factor": Real(least=1e-30, most=1),
        "end_factor": _SHARE,
        "total_iters": _STEPS,
    },
    "MultiStepLR": {"milestones": Several(None, Whole()), "gamma": Real()},
    "OneCycleLR": {
        **_MOMENTUM,
        **dict.fromkeys(("total_steps", "epochs", "steps_per_epoch"), _STEPS),
        **dict.fromkeys(("div_factor", "final_div_factor"), Real(exclusive=True)),
        "max_lr": Real(),
        "pct_start": _SHARE,
        "anneal_strategy": Choice(None, ("cos", "linear")),
        "three_phase": OFF,
    },
    "PolynomialLR": {"total_iters": _STEPS, "power": Real()},
    # zerolab's loop does not run this one, so only its names are checked.
    "ReduceLROnPlateau": dict.fromkeys(
        ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "min_lr", "eps"),
        Kind(),
    ),
    "StepLR": {"step_size": _STEPS, "gamma": Real()},
}
SCHEDULERS = OWN_SCHEDULERS | {
    name: {
        key: Unquoted(kind.default, kind) if isinstance(kind, Real) else kind
        for key, kind in (keys if name == "ReduceLROnPlateau" else keys | _EPOCH).items()
    }
    for name, keys in _TORCH_SCHEDULERS.items()
}
REQUIRED = {
    "WarmupDecayLR": ("total_num_steps",),
    "WarmupCosineLR": ("total_num_steps",),
    "OneCycle": ("cycle_min_lr", "cycle_max_lr"),
    "CosineAnnealingLR": ("T_max",),
    "CosineAnnealingWarmRestarts": ("T_0",),
    "CyclicLR": ("base_lr", "max_lr"),
    "ExponentialLR": ("gamma",),
    "MultiStepLR": ("milestones",),
    "OneCycleLR": ("max_lr",),
    "StepLR": ("step_size",),
}


def scheduler_block(draft: Draft) -> Block:
    check_type(draft, "scheduler", tuple(SCHEDULERS), "WarmupLR")
    name = str(draft.get("scheduler.type"))
    params = Block({**SCHEDULERS.get(name, {})}, partial=name not in SCHEDULERS)
    return Block({"type": Text(), "params": params}, strict=False)


def check_scheduler(draft: Draft) -> None:
    name = draft.get("scheduler.type")
    if not name:
        return
    params = draft.config["scheduler"].setdefault("params", {})  # DeepSpeed fails without it
    required = REQUIRED.get(name, ())
    if name == "OneCycleLR" and not {"epochs", "steps_per_epoch"} <= params.keys():
        required += ("total_steps",)
    for key in required:
        path = f"scheduler.params.{key}"
        if key not in params and not draft.has_fault(path):
            value = '"auto" or a number' if key == "total_num_steps" else 'a value, not "auto"'
            draft.problem(path, f"is missing, and {name} needs it", f"give it {value}")
    if name == "WarmupDecayLR" and "warmup_max_lr" not in params:
        draft.put(PEAK_RATE, 0.001)
        draft.note(PEAK_RATE, "is not set, so WarmupDecayLR climbs to its own default of 0.001")
    rate, peak = draft.pinned(LEARNING_RATE), draft.pinned(PEAK_RATE)
    if None not in (rate, peak) and rate != peak:
        draft.note(LEARNING_RATE, f"no effect; the scheduler climbs to {peak}")

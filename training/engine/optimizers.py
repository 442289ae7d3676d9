"""The optimizer and scheduler that a DeepSpeed config names. None of them needs a compiler.

DeepSpeed builds its own on first use, and pods may have none. Only its CPU Adam is worth trying.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.runtime import lr_schedules
from transformers import get_scheduler

from zerolab.training.contract.spec import TrainContract
from zerolab.training.errors import RunError
from zerolab.training.kernels import cpu_adam
from zerolab.training.kernels.adam_8bit import AdamW8bit
from zerolab.training.kernels.checks import note, passes_on_all_ranks
from zerolab.training.patches.offline_imports import import_bitsandbytes

# These choose between implementations of the same update.
_IMPLEMENTATION_KEYS = (
    *("torch_adam", "fused", "foreach", "capturable", "differentiable"),
    *("set_grad_none", "fp32_optimizer_states"),
)
_ADAM_KEYS = ("lr", "betas", "eps", "weight_decay")
_PIECE_ELEMENTS = 2**22

Factory = Callable[[Any], Any]


def factories(contract: TrainContract, steps: int) -> tuple[Factory, Factory | None]:
    """For `deepspeed.initialize`. Both are tried here, so that a bad block fails before loading."""
    optimizer, scheduler = _optimizer(contract), _scheduler(contract, steps)
    block = "optimizer"
    try:
        trial = optimizer([torch.nn.Parameter(torch.zeros(1))])
        block = "scheduler"
        schedule = scheduler(trial) if scheduler else None
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        raise RunError(f"the DeepSpeed config's {block}.params are not valid: {error}") from None
    # The only one that raises when it is stepped past its end.
    if isinstance(schedule, torch.optim.lr_scheduler.OneCycleLR) and schedule.total_steps < steps:
        raise RunError(
            f"OneCycleLR ends after {schedule.total_steps} of the run's {steps} steps; "
            f"set scheduler.params.total_steps to {steps} in the DeepSpeed config"
        )
    if isinstance(trial, torch.optim.Adam):
        optimizer = functools.partial(_portable, _offloaded_adam(contract, trial) or optimizer)
    return optimizer, scheduler


def _offloaded_adam(contract: TrainContract, like: torch.optim.Adam) -> Factory | None:
    """DeepSpeed's CPU Adam, if the run can use it. Every rank must call this."""
    zero, given = contract.ds_config.get("zero_optimization") or {}, like.defaults
    place = (zero.get("offload_optimizer") or {}).get("device")
    if not (zero.get("stage") and place in ("cpu", "nvme") and contract.run.fused_kernels):
        return None
    otherwise = "PyTorch's Adam steps on the CPU, since DeepSpeed's could not be built"
    if given["amsgrad"] or given["maximize"] or not passes_on_all_ranks(cpu_adam.build, otherwise):
        return None
    note(f"DeepSpeed's CPU Adam steps on {torch.get_num_threads()} thread(s) for each rank")
    params = {key: given[key] for key in _ADAM_KEYS}
    return functools.partial(DeepSpeedCPUAdam, **params, adamw_mode=given["decoupled_weight_decay"])


def _portable(adam: Factory, parameters: Any) -> Any:
    """Either Adam takes up the other's checkpoint. They differ in their options and their count."""
    optimizer = adam(parameters)
    own = {key: value for key, value in optimizer.defaults.items() if key not in _ADAM_KEYS}
    is_torch = isinstance(optimizer, torch.optim.Adam)

    def adopt(*_: object) -> None:
        for group in optimizer.param_groups:
            group.update(own)
            for weight in group["params"]:
                state = optimizer.state.get(weight, {})
                if "step" in state and is_torch:
                    state["step"] = torch.as_tensor(state["step"]).to(weight.device, torch.float32)
                elif "step" in state:
                    state["step"] = int(state["step"])

    optimizer.register_step_pre_hook(adopt)
    return optimizer


def _optimizer(contract: TrainContract) -> Factory:
    run, block = contract.run, contract.ds_config.get("optimizer") or {}
    if not block.get("type"):
        if run.learning_rate is None:
            raise RunError("the DeepSpeed config has no optimizer, and run.json no learning_rate")
        block = {
            "type": "AdamW",
            "params": {"lr": run.learning_rate, "weight_decay": run.weight_decay},
        }
    name, given = block["type"].lower(), block.get("params") or {}
    params = {key: value for key, value in given.items() if key not in _IMPLEMENTATION_KEYS}
    if name in ("adam", "adamw"):
        if not params.pop("bias_correction", True):
            raise RunError("optimizer.params.bias_correction cannot be false; remove it")
        if not given.get("torch_adam"):
            params.setdefault("weight_decay", 0.0)  # DeepSpeed's default; torch's is 0.01
        # DeepSpeed's "Adam" is AdamW unless it is told otherwise.
        decoupled = params.pop("adam_w_mode", True) or name == "adamw"
        if run.optimizer == "adamw_8bit":
            import_bitsandbytes()
            return functools.partial(AdamW8bit, **params)
        # Only the fused kernel needs no temporary as large as the rank's partition.
        adam = torch.optim.AdamW if decoupled else torch.optim.Adam
        return functools.partial(adam, **params, fused=True)
    others: dict[str, Any] = {"lion": Lion, "adagrad": Adagrad, "sgd": torch.optim.SGD}
    if name not in others:
        raise RunError(f"zerolab cannot train with the optimizer {block['type']}; use AdamW")
    return functools.partial(others[name], **params)


def _scheduler(contract: TrainContract, steps: int) -> Factory | None:
    block = contract.ds_config.get("scheduler") or {}
    if not (name := block.get("type")):
        return _own_schedule(contract, steps)
    params = dict(block.get("params") or {})
    if contract.run.schedule_follows_run:
        params["total_num_steps"] = steps
    kind = getattr(lr_schedules, name, None) or getattr(torch.optim.lr_scheduler, name, None)
    if kind is None or name == "ReduceLROnPlateau":
        raise RunError(f"zerolab cannot train with the scheduler {name}; use WarmupDecayLR")
    # DeepSpeed would hand a torch scheduler its own wrapper, which that refuses.
    return functools.partial(kind, **params)


def _own_schedule(contract: TrainContract, steps: int) -> Factory | None:
    """The Hugging Face Trainer's, so that a recipe's figures mean the same."""
    warmup, decay = contract.run.warmup_of(steps), contract.run.decay
    if not warmup and decay == "constant":
        return None
    if warmup >= steps and not contract.submission.trial:
        if warmup > steps and not contract.submission.resumes:
            raise RunError(
                f"warmup_steps is {warmup}, and the run has only {steps} steps, so it would never "
                f"reach learning_rate; use about {max(1, steps // 10)}, or raise epochs"
            )
        note(f"the run's {steps} steps end within its {warmup} warmup_steps, below learning_rate")
    name = "constant_with_warmup" if decay == "constant" else decay
    return functools.partial(get_scheduler, name, num_warmup_steps=warmup, num_training_steps=steps)


class _OneState(torch.optim.Optimizer):
    """Makes its state at the first step, by when ZeRO has swapped in its flat partitions."""

    def update(self, weight: Any, grad: Any, state: Any, group: dict[str, Any], step: int) -> None:
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (p for p in group["params"] if p.grad is not None):
                state = self.state[weight]
                if not state:
                    start = group.get("initial_accumulator_value", 0.0)
                    state.update(step=0, running=torch.full_like(weight, start))
                state["step"] += 1
                # In pieces, so that temporaries are small beside a partition of gigabytes.
                flat = (t.view(-1) for t in (weight, weight.grad.contiguous(), state["running"]))
                for w, g, s in zip(*(t.split(_PIECE_ELEMENTS) for t in flat), strict=True):
                    self.update(w, g, s, group, state["step"])


class Lion(_OneState):
    """With the defaults of DeepSpeed's."""

    def __init__(
        self,
        params: Iterable[torch.Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def update(self, weight: Any, grad: Any, state: Any, group: dict[str, Any], step: int) -> None:
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(grad.lerp(state, group["betas"][0]).sign_(), alpha=group["lr"])
        state.lerp_(grad, 1 - group["betas"][1])


class Adagrad(_OneState):
    """ZeRO replaces torch's with a second one, which the scheduler and NVMe swapping lose."""

    def __init__(
        self,
        params: Iterable[torch.Tensor],
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
    ) -> None:
        rates = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        super().__init__(params, {**rates, "initial_accumulator_value": initial_accumulator_value})

    def update(self, weight: Any, grad: Any, state: Any, group: dict[str, Any], step: int) -> None:
        grad = grad.add(weight, alpha=group["weight_decay"])
        rate = group["lr"] / (1 + (step - 1) * group["lr_decay"])
        weight.addcdiv_(grad, state.addcmul_(grad, grad).sqrt().add_(group["eps"]), value=-rate)

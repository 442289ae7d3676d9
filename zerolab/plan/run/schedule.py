"""The course of a run's learning rate."""

from typing import Any

from zerolab.lab.problems import RunPath
from zerolab.lab.run_schema import Run
from zerolab.plan.findings import Findings
from zerolab.training.contract.jobs import Train

# That of DeepSpeed's Warmup schedulers.
_DEFAULT_WARMUP_STEPS = 1000


def check_schedule(path: RunPath, run: Run, ds_config: dict[str, Any], findings: Findings) -> None:
    """`ds_config` is the run's own file, if it has one. A run by epochs is checked as it starts."""
    scheduler, file = ds_config.get("scheduler") or {}, run.deepspeed_config
    key, warmup, place = "warmup_steps", run.warmup_steps, ""
    if scheduler.get("type"):
        for own in "warmup_steps", "warmup_ratio", "decay":
            if own in run.model_fields_set and getattr(run, own) not in (0, "constant"):
                message = f"the scheduler in {file} sets the learning rate's course already"
                findings.problem(path.key(own), message, "remove this key, or that scheduler")
        key, warmup = "deepspeed_config", _warmup_steps(scheduler)
        place = f" as scheduler.params.warmup_num_steps in {file}"
    elif run.warmup_steps and run.warmup_ratio:
        findings.problem(path.key("warmup_ratio"), "warmup_steps is set too", "keep one")
    if run.steps and warmup > run.steps and not run.script:
        findings.problem(
            path.key(key),
            f"a warm-up of {warmup} steps is longer than the run's {run.steps}, which would never "
            "reach its learning rate",
            f"use about {max(1, run.steps // 10)}{place}, or raise steps",
        )


def _warmup_steps(scheduler: dict[str, Any]) -> int:
    default = _DEFAULT_WARMUP_STEPS if scheduler["type"].startswith("Warmup") else 0
    return int((scheduler.get("params") or {}).get("warmup_num_steps", default))


def describe_schedule(run: Train, ds_config: dict[str, Any]) -> tuple[float | None, str]:
    """The highest rate, if one key gives it, and how the rate moves."""
    optimizer, scheduler = (ds_config.get(key) or {} for key in ("optimizer", "scheduler"))
    rate = (optimizer.get("params") or {}).get("lr", run.learning_rate)
    if name := scheduler.get("type"):
        peaks = ("warmup_max_lr", "cycle_max_lr", "max_lr")
        params, warmup = scheduler.get("params") or {}, _warmup_steps(scheduler)
        rate = next((params[key] for key in peaks if isinstance(params.get(key), float)), rate)
        return rate, name + f", with {warmup} steps of warm-up" * bool(warmup)
    course = "constant" if run.decay == "constant" else f"{run.decay} decay to 0"
    if warmup := run.warmup_of(run.steps or 0):
        return rate, f"{warmup} step{'s' * (warmup > 1)} of warm-up, then {course}"
    if run.warmup_ratio and not run.steps:
        return rate, f"warm-up over {run.warmup_ratio * 100:g}% of the steps, then {course}"
    return rate, course

"""One run under other ZeRO settings, each planned as if the lab file had asked for it."""

from collections.abc import Iterable
from dataclasses import dataclass

from zerolab.lab.problems import RunPath
from zerolab.lab.run_schema import Zero
from zerolab.plan.findings import Findings
from zerolab.plan.fit.runs import RunPlan, plan_run

BASELINE = "no-zero"
VARIANTS = {
    BASELINE: Zero(stage=0, offload="none"),
    "stage1": Zero(stage=1, offload="none"),
    "stage2": Zero(stage=2, offload="none"),
    "stage3": Zero(stage=3, offload="none"),
    "offload": Zero(offload="optimizer"),
    "offload-all": Zero(stage=3, offload="all"),
    "nvme": Zero(stage=3, offload="nvme"),
}
_LONGEST_LABEL = 63


@dataclass(frozen=True)
class Variant:
    name: str
    planned: RunPlan | None
    """If it does not fit, the nearest to fitting."""
    why_not: str = ""
    """Empty if it can run."""


def usual_variants(run: RunPlan) -> list[str]:
    """The two slowest only for a run that uses them itself."""
    offloads = ("none", "optimizer", run.zero.offload)
    return [name for name, zero in VARIANTS.items() if zero.offload in offloads]


def trial_name(run: str, variant: str) -> str:
    """Longer than a run's name may be, so that a trial is never taken for a run's submission."""
    return f"{run}-{variant}-timed-as-one-trial-of-zerolab-bench"[:_LONGEST_LABEL].rstrip("-")


def plan_variants(own: RunPlan, variants: Iterable[str], steps: int, here: bool) -> list[Variant]:
    """Every variant trains on the same rows. What the run leaves open is chosen for each."""
    name, run = own.contract.run.name, own.request.run
    model, hardware = own.request.model, own.request.hardware
    same = {
        "workers": own.batch.workers,
        "global_batch": own.batch.global_batch,
        "precision": own.precision,
        "steps": steps,
        "epochs": None,
        "warmup_steps": 0,
        "warmup_ratio": None,
        "max_restarts": 0,
        "deepspeed_config": None,
    }

    def planned(variant: str) -> Variant:
        zero = VARIANTS[variant].model_copy(update={"bucket_size": own.zero.bucket_size})
        findings, changed = Findings(), run.model_copy(update={**same, "zero": zero})
        trial = plan_run(RunPath(trial_name(name, variant)), changed, model, hardware, findings)
        if problems := findings.problems + ([] if here else findings.blockers):
            return Variant(variant, trial, "; ".join(problem.message for problem in problems))
        assert trial
        if trial.choice and not trial.choice.fits and run.check_memory:
            return Variant(variant, trial, f"does not fit: it {trial.choice.best.why_not}")
        return Variant(variant, trial)

    return list(map(planned, variants))

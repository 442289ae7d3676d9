"""The ZeRO settings that a run leaves open."""

from dataclasses import replace

from zerolab.lab.problems import RunPath
from zerolab.lab.run_schema import Offload, Run
from zerolab.plan.findings import Findings
from zerolab.plan.run.zero import Zero, preset_named

# Stage 2 is first, to win ties. Stage 0 is never faster than stage 1.
_STAGES: dict[Offload, tuple[int, ...]] = {
    "none": (2, 1, 3),
    "optimizer": (2, 1, 3),
    "all": (3,),
    "nvme": (3,),
}


def zero_options(
    path: RunPath, run: Run, offloads: list[Offload], findings: Findings
) -> list[Zero]:
    """The first is taken where memory cannot be checked. `offloads` are those to choose from."""
    if run.deepspeed_config:
        return [preset_named(run.deepspeed_config) or Zero(2)]
    stage, offload = (run.zero.stage, run.zero.offload) if run.zero else (None, None)
    here = path.key("zero.offload")
    if offload in ("all", "nvme") and stage not in (None, 3):
        message = f"only stage 3 can offload parameters; DeepSpeed would ignore it at stage {stage}"
        findings.problem(here, message, "use stage: 3" + ", or offload: optimizer" * bool(stage))
    elif offload == "optimizer" and stage == 0:
        findings.problem(here, "stage 0 offloads nothing", "use stage: 2")
    bucket_size = run.zero.bucket_size if run.zero else None
    found = [
        Zero(option, kind, bucket_size)
        for kind in ([offload] if offload else offloads)
        for option in _STAGES[kind]
        if stage in (None, option)
    ]
    return found or [Zero(0, "none", bucket_size)]


def tunings(zero: Zero, on_gpus: bool, ranks_per_pod: int) -> list[Zero]:
    """The ways to run a stage and offload, of which the last takes the least memory.

    `ranks_per_pod` is 1 unless there are several pods, all of that size.
    """
    sizes = (False,) if zero.offload == "nvme" else (False, True)
    pins = (True, False) if on_gpus and zero.offload in ("optimizer", "all") else (False,)
    is_sharded_on_cards = zero.stage == 3 and zero.offload in ("none", "optimizer")
    return [
        replace(zero, lean=lean, overlaps=on_gpus, pinned=pinned, hpz_ranks=ranks)
        for ranks in dict.fromkeys((ranks_per_pod if is_sharded_on_cards else 1, 1))
        for lean in sizes
        for pinned in pins
    ]

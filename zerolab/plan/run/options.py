"""The ZeRO settings that a run leaves open."""

from zerolab.lab.problems import RunPath
from zerolab.lab.schema import Offload, Run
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

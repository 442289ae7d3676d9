"""Plans a run again, with what is known only when it is submitted."""

from collections.abc import Mapping
from dataclasses import replace

from zerolab.lab.cards import Card
from zerolab.lab.problems import InvalidLabError
from zerolab.models.model import Model
from zerolab.plan.findings import Findings
from zerolab.plan.fit.runs import Request, RunPlan
from zerolab.plan.planner import plan_runs


def plan_at_submission(
    planned: RunPlan, source: str, model: Model, card: Card | None
) -> tuple[RunPlan, list[str]]:
    """With a model under /shared, or the lab's cards. Returns the plan and its notes.

    `source` names the file in a refusal.
    """
    request = planned.request
    hardware = replace(request.hardware, found_card=card)
    model = replace(model, adapter=request.model.adapter)
    return _replanned(planned, source, replace(request, model=model, hardware=hardware))


def plan_with_keys(planned: RunPlan, source: str, keys: Mapping[str, object]) -> RunPlan:
    """With the keys that it takes over from a checkpoint."""
    request, lab = planned.request, planned.request.hardware.lab
    runs = {request.path.name: request.run.model_copy(update=keys)}
    hardware = replace(request.hardware, lab=lab.model_copy(update={"runs": runs}))
    return _replanned(planned, source, replace(request, hardware=hardware))[0]


def _replanned(planned: RunPlan, source: str, request: Request) -> tuple[RunPlan, list[str]]:
    name, findings = request.path.name, Findings()
    files = {name: request.file} if request.file else {}
    runs = plan_runs([request.path], request.hardware, {name: request.model}, files, findings)
    if findings.problems:
        raise InvalidLabError(source, findings.problems)
    asked = {key: getattr(planned.contract.run, key) for key in ("name", "priority", "sweep")}
    return replace(runs[name], contract=runs[name].contract.with_run(**asked)), findings.notes

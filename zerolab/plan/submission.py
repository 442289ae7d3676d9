"""Plans a run again with what only its lab can tell: a model under /shared, or the lab's cards."""

from dataclasses import replace

from zerolab.lab.cards import Card
from zerolab.lab.problems import InvalidLabError
from zerolab.models.model import Model
from zerolab.plan.findings import Findings
from zerolab.plan.fit.runs import RunPlan
from zerolab.plan.planner import plan_runs


def plan_at_submission(
    planned: RunPlan, source: str, model: Model, card: Card | None
) -> tuple[RunPlan, list[str]]:
    """Returns the plan and its notes. `source` names the file in a refusal."""
    request, findings = planned.request, Findings()
    name = request.path.name
    files = {name: request.file} if request.file else {}
    hardware = replace(request.hardware, found_card=card)
    runs = plan_runs([request.path], hardware, {name: model}, files, findings)
    if findings.problems:
        raise InvalidLabError(source, findings.problems)
    asked = planned.contract.run
    contract = runs[name].contract.with_run(name=asked.name, priority=asked.priority)
    return replace(runs[name], contract=contract), findings.notes

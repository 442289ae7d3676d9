"""A run that is planned and can be started, from a lab file or a run file, on a lab or here."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from zerolab.computer import inspect_computer
from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.backends.cluster import connect, submit
from zerolab.jobs.backends.cluster.cards import find_card
from zerolab.jobs.backends.local import process
from zerolab.jobs.storage.inputs import read_shared_model
from zerolab.jobs.storage.transfer import Progress
from zerolab.jobs.submissions import Ref
from zerolab.jobs.target import Target
from zerolab.lab.access_file import find_access
from zerolab.lab.problems import suggest
from zerolab.lab.run_file import RunFile
from zerolab.lab.stack import Stack, find_stack, stack_named
from zerolab.plan.fit.runs import RunPlan
from zerolab.plan.load import load_plan
from zerolab.plan.planner import Plan
from zerolab.plan.run_file import load_run, load_run_here
from zerolab.plan.submission import plan_at_submission
from zerolab.training.contract.jobs import Priority


@dataclass(frozen=True)
class PlannedRun:
    target: Target
    file: Stack
    """Where the run is written. Its relative paths start there."""
    run: RunPlan
    notes: list[str]
    lab_plan: Plan | None = None
    """The plan of the lab file that has the run."""

    @property
    def name(self) -> str:
        return self.run.contract.run.name

    @property
    def written_in(self) -> str:
        """The section of the lab file that has the run's keys, or the run file."""
        path = self.run.request.path
        return str(path) if path.in_lab_file else self.file.label

    def start(
        self, progress: Progress, resumes: Ref | None = None, trial: RunPlan | None = None
    ) -> Ref:
        """`trial` is a variant that is submitted in the run's place, only to be timed.

        On this computer, nothing runs before `process.run_here`.
        """
        run, target = trial or self.run, self.target
        trial_of = self.name if trial else ""
        if target.lab is None:
            # A lab file's run was planned for the lab's cards, which this computer may lack.
            contract = run.contract.with_run(accelerator="auto") if self.lab_plan else run.contract
            return process.prepare(self.file, contract, target.runs_folder, trial_of, resumes)
        if self.lab_plan:
            submit.check_deployed(target.kube, self.file, self.lab_plan, self.name)
        limits = submit.read_limits(target.kube)
        writes_bytes = 0 if trial else self.writes_bytes
        return submit.submit_run(
            target.kube, self.file, run.contract, limits, progress, resumes, trial_of, writes_bytes
        )

    @property
    def writes_bytes(self) -> int:
        """The most that it will have on /shared. Of a script, that is not known."""
        choice = self.run.choice
        return (
            choice.best.estimate.shared_bytes if choice and self.run.contract.run.has_steps else 0
        )


def plan_target(
    target: Target, priority: Priority | None = None, check_memory: bool = True
) -> list[PlannedRun]:
    """One, or the runs of a sweep.

    `check_memory` can be turned off for a run file that will not be started.
    """
    planned = _plan_offline(target, priority, check_memory)
    return list(map(_with_the_lab, planned)) if target.lab and check_memory else planned


def _with_the_lab(planned: PlannedRun) -> PlannedRun:
    run, target = planned.run, planned.target
    if not run.checked_at_submission:
        return planned
    model, on_gpus = run.request.model, run.training.accelerator == "gpu"
    if model.is_on_lab:
        with target.open() as backend:
            inputs = run.contract.run.inputs_as_written()
            model = read_shared_model(backend.files, planned.file, inputs)
    card = find_card(target.kube) if on_gpus and not (run.room and run.room.card) else None
    run, notes = plan_at_submission(run, planned.file.label, model, card)
    return replace(planned, run=run, notes=notes)


def _plan_offline(
    target: Target, priority: Priority | None, check_memory: bool
) -> list[PlannedRun]:
    file, options = target.file, {"priority": priority} if priority else {}
    keys: dict[str, object] = {**options} if check_memory else {**options, "check_memory": False}
    if isinstance(file, RunFile):
        if target.lab is None:
            runs, notes = load_run_here(file, inspect_computer(), keys)
        else:
            limits, user = submit.read_limits(target.kube), connect.whoami(target.kube)
            runs, notes = load_run(file, limits, user, keys)
        if not (named := _named(runs, target.run)):
            raise UsageError(
                f"{file.label} is a run file, so no run follows it", f"remove {target.run}"
            )
        return [PlannedRun(target, file, run, notes) for run in named]
    stack = file or _own_stack(target)
    plan = _plan_with(stack, target.run)
    return [
        PlannedRun(target, stack, replace(run, contract=run.contract.with_run(**options)), [], plan)
        for run in _named(plan.runs.values(), target.run)
    ]


def _named(runs: Iterable[RunPlan], name: str) -> list[RunPlan]:
    return [
        r for r in runs if name in (r.contract.run.name, r.contract.run.inputs_as_written().name)
    ]


def _own_stack(target: Target) -> Stack:
    if target.lab is None:
        raise UsageError(
            f"{target.run} is neither a run file nor a stack",
            "give a file like run.yaml, with `model:` and `data:` in it, or a stack and its run",
        )
    if not stack_named(target.lab).file.is_file() and find_access(target.lab):
        raise UsageError(
            "`train` submits a run of the lab file, which only the administrator has",
            "write your run in a file of its own, and use `zerolab submit FILE`",
        )
    return find_stack(target.lab)


def _plan_with(stack: Stack, run: str) -> Plan:
    plan = load_plan(stack, may_set_up=True)
    known = [name for name in plan.lab.runs if run in (name, plan.lab.written_name(name))]
    if known and known[0] not in plan.runs:
        raise ZerolabError(f"{run} is parked", f"remove `enabled: false` from runs.{run}")
    if not known:
        fix = suggest(run, plan.runs) if plan.runs else "add it under `runs:`"
        raise UsageError(f"{stack.label} has no run {run}", fix)
    return plan

"""A model from any checkpoint: the export that exists, or a job that makes it.

That job is the run itself, resumed at the checkpoint with no steps left. So it has the pods and the
ZeRO setting that are known to hold the model, and the checks that every export has.
"""

from dataclasses import dataclass
from typing import Any

from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.backends.base import Backend
from zerolab.jobs.submissions import Ref, State, saved_steps, submitted_job, training_contract
from zerolab.lab.fields import name_with
from zerolab.lab.problems import either
from zerolab.training.contract import checkpoint_files
from zerolab.training.contract.folder import MODEL_FOLDER
from zerolab.training.contract.spec import TrainContract


@dataclass(frozen=True)
class ExportJob:
    contract: TrainContract
    paths: dict[str, Any]
    """Fields of its `Submission`."""


def find_or_plan_export(
    backend: Backend, which: str, step: int | None, needs_whole: bool
) -> State | ExportJob:
    """Without a `step`, the one that the run would export. `needs_whole` rules out an adapter."""
    newest = backend.newest(which)
    refs = [ref for ref in reversed(backend.submissions(which)) if ref.run == newest.run]
    refs = [ref for ref in refs if ref == newest or backend.is_own(ref)]
    saved: set[int] = set()
    for ref in refs:
        if not ((job := submitted_job(backend.files, ref)) and job.has_steps):
            raise UsageError(f"{ref.run} {ref.id} is not a run of zerolab's own loop")
        state, steps = backend.look(ref), saved_steps(backend.files, ref.folder)
        contract = training_contract(backend.files, ref)
        if _holds(state, step, needs_whole):
            return state
        best = contract.run.keep_best and checkpoint_files.best_step(steps, state.held_out)
        if (wanted := step or best or max(steps, default=0)) in steps:
            backend.require_in_own_space(ref)
            return _made_before(backend, ref, wanted, needs_whole) or _job(
                contract, wanted, needs_whole
            )
        if step and (earlier := _made_before(backend, ref, step, needs_whole)):
            return earlier
        saved.update(steps)
    if saved:
        raise ZerolabError(
            f"{which} has no checkpoint of step {step}",
            f"use --step {either(sorted(saved))}; checkpoint_steps and keep_checkpoints keep more",
        )
    raise ZerolabError(f"{which} has no checkpoint to export", "train it for longer")


def exported_step(state: State) -> int:
    """A result of 0.1.0 does not say."""
    return state.exported_step or int(state.last.get("step", 0))


def _holds(state: State, step: int | None, needs_whole: bool) -> bool:
    is_usable = state.status == "succeeded" and (state.export == MODEL_FOLDER or not needs_whole)
    return is_usable and step in (None, exported_step(state))


def _name(run: str, step: int) -> str:
    return name_with(run, f"step-{step}")


def _made_before(backend: Backend, origin: Ref, step: int, needs_whole: bool) -> State | None:
    for ref in (ref for ref in backend.submissions(None) if ref.run == _name(origin.run, step)):
        job = submitted_job(backend.files, ref)
        is_of_it = job and job.submission and job.submission.resumes == origin.folder
        if is_of_it and _holds(state := backend.look(ref), step, needs_whole):
            return state
    return None


def _job(origin: TrainContract, step: int, needs_whole: bool) -> ExportJob:
    run, submission = origin.run, origin.submission
    contract = origin.with_run(
        name=_name(run.name, step),
        steps=step,
        lora=run.lora and run.lora.model_copy(update={"merge": run.lora.merge or needs_whole}),
        keep_best=False,
        early_stopping=None,
        report_to=[],
        sweep=None,
    )
    paths = {key: value for key, value in submission if key not in ("id", "folder", "user")}
    return ExportJob(contract, paths | {"resumes": submission.folder, "resumes_step": step})

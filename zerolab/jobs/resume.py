"""Which submission `train --resume` goes on from, and what the run takes over from it."""

from dataclasses import dataclass

from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.backends.base import Backend
from zerolab.jobs.submissions import Ref, saved_steps, training_contract
from zerolab.plan.fit.runs import RunPlan
from zerolab.plan.submission import plan_with_keys
from zerolab.training.contract import resume_rules
from zerolab.training.contract.jobs import Train
from zerolab.training.contract.spec import TrainContract
from zerolab.training.errors import RunError


class NothingToResumeError(ZerolabError):
    pass


class AllDoneError(ZerolabError):
    pass


@dataclass(frozen=True)
class Origin:
    ref: Ref
    step: int
    settings: dict[str, object]
    """Those that it recorded, and that take the place of today's defaults."""
    run: RunPlan
    """Planned with them."""


def find_origin(backend: Backend, run: RunPlan, which: str, source: str, written_in: str) -> Origin:
    """`which` is a run, for its newest submission that has a checkpoint, or a submission's id.

    `source` names the run's file, and `written_in` that or the section that has its keys.
    """
    if not run.contract.run.has_steps:
        raise UsageError(
            "a script keeps its own checkpoints, so zerolab cannot resume it",
            "give it the earlier submission's output folder among its `args`",
        )
    backend.newest(which)  # refuses the name of a sweep
    if not (refs := [r for r in backend.submissions(which) if r.id == which or backend.is_own(r)]):
        raise ZerolabError(
            f"the submissions of {which} are someone else's", "name one by id, with --resume-from"
        )
    for ref in reversed(refs):
        if not (state := backend.look(ref)).ended:
            raise ZerolabError(f"{ref.run} {ref.id} has not ended", "wait for it, or stop it first")
        if not (found := saved_steps(backend.files, ref.folder)):
            continue
        backend.require_in_own_space(ref)
        old = training_contract(backend.files, ref)
        settings = _recorded(old, run)
        run = plan_with_keys(run, source, settings) if settings else run
        new = run.contract.of_kind(Train)
        try:
            resume_rules.check(old, new, written_in)
        except RunError as error:
            raise ZerolabError(str(error)) from None
        # With `lora.merge` or `keep_best`, only the export would differ.
        keys = ("steps", "epochs", "lora", "keep_best", "early_stopping")
        if state.status == "succeeded" and all(
            getattr(old.run, key) == getattr(new.run, key) for key in keys
        ):
            raise AllDoneError(
                f"{ref.run} {ref.id} has done all of its {found[-1]} steps",
                "raise `steps` or `epochs` to go on, or train without --resume",
            )
        return Origin(ref, found[-1], settings, run)
    raise NothingToResumeError(f"{which} has no checkpoint to resume", "train without --resume")


def _recorded(old: TrainContract, plan: RunPlan) -> dict[str, object]:
    before, now, written = old.run, plan.training, plan.request.run.model_fields_set
    settings: dict[str, object] = {}
    if before.sequence_length != now.sequence_length:
        settings["sequence_length"] = before.sequence_length
    if before.long_rows and before.long_rows != now.long_rows:
        settings["long_rows"] = before.long_rows
    batch, unit = old.ds_config.get("train_batch_size"), plan.request.run.micro_batch or 1
    is_open = not (plan.request.file and plan.case.run.global_batch)
    if batch and is_open and batch != plan.batch.global_batch and not batch % (now.workers * unit):
        settings["global_batch"] = batch
    if not any(
        (each.ds_config.get("scheduler") or {}).get("type") for each in (old, plan.contract)
    ):
        if before.decay != now.decay:
            settings["decay"] = before.decay
        key = "warmup_ratio" if before.warmup_ratio else "warmup_steps"
        is_other = (before.warmup_steps, before.warmup_ratio) != (0, now.warmup_ratio)
        if is_other and not written & {"warmup_steps", "warmup_ratio"}:
            settings[key] = getattr(before, key)
    return {key: value for key, value in settings.items() if key not in written}

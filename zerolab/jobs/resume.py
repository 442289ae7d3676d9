"""Which submission `train --resume` goes on from."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.backends.base import Backend
from zerolab.jobs.storage.files import Files
from zerolab.jobs.submissions import Ref
from zerolab.training.contract import checkpoint_files, resume_rules
from zerolab.training.contract.folder import CHECKPOINT_FOLDER, CONTRACT_FOLDER, RESULT_FILE
from zerolab.training.contract.formats import read_job
from zerolab.training.contract.jobs import Train
from zerolab.training.contract.spec import Contract
from zerolab.training.errors import RunError


@dataclass(frozen=True)
class Origin:
    ref: Ref
    step: int
    settings: dict[str, object]
    """Those that it recorded, and that take the place of today's defaults."""


def find_origin(
    backend: Backend, contract: Contract, which: str, written_in: str, written: Collection[str] = ()
) -> Origin:
    """`which` is a run, for its newest submission that has a checkpoint, or a submission's id.

    `written` are the keys that the run sets.
    """
    if not contract.run.has_steps:
        raise UsageError(
            "a script keeps its own checkpoints, so zerolab cannot resume it",
            "give it the earlier submission's output folder among its `args`",
        )
    read, new = backend.files.tail, contract.of_kind(Train)
    if not (refs := [r for r in backend.submissions(which) if r.id == which or backend.is_own(r)]):
        raise ZerolabError(
            f"the submissions of {which} are someone else's", "name one by id, with --resume-from"
        )
    for ref in reversed(refs):
        if not backend.look(ref).ended:
            raise ZerolabError(f"{ref.run} {ref.id} has not ended", "wait for it, or stop it first")
        if found := _saved_steps(backend.files, ref):
            run, config = (
                read(f"{ref.folder}/{CONTRACT_FOLDER}/{name}")
                for name in ("run.json", "ds_config.json")
            )
            try:
                old = Contract(read_job(run), json.loads(config)).of_kind(Train)
                settings = _recorded(old.run, new.run, written)
                resume_rules.check(old, new.with_run(**settings), written_in)
            except RunError as error:
                raise ZerolabError(str(error)) from None
            keys = ("steps", "epochs", "lora")  # with `lora.merge`, only the export would differ
            is_same = all(getattr(old.run, key) == getattr(contract.run, key) for key in keys)
            result = json.loads(read(f"{ref.folder}/{RESULT_FILE}") or "{}")
            if is_same and result.get("status") == "succeeded":
                raise ZerolabError(
                    f"{ref.run} {ref.id} has done all of its {max(found)} steps",
                    "raise `steps` or `epochs` to go on, or train without --resume",
                )
            return Origin(ref, max(found), settings)
    raise ZerolabError(f"{which} has no checkpoint to resume", "train without --resume")


def _recorded(old: Train, new: Train, written: Collection[str]) -> dict[str, object]:
    settings: dict[str, object] = {}
    # The plan's memory is enough for shorter rows, and not for longer ones.
    if old.sequence_length < new.sequence_length:
        settings["sequence_length"] = old.sequence_length
    if old.long_rows and old.long_rows != new.long_rows:
        settings["long_rows"] = old.long_rows
    return {key: value for key, value in settings.items() if key not in written}


def _saved_steps(files: Files, ref: Ref) -> list[int]:
    folder = f"{ref.folder}/{CHECKPOINT_FOLDER}"
    names = [entry.name for entry in files.listing(folder)] if files.stat(folder) else []
    return [
        checkpoint_files.step_of(Path(name))
        for name in filter(checkpoint_files.is_checkpoint, names)
        if files.stat(f"{folder}/{name}/{checkpoint_files.COMPLETE}")
    ]

"""Which submission `train --resume` goes on from."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.connect import whoami
from zerolab.jobs.files import Files, read_here
from zerolab.jobs.submissions import Ref, find_submissions, look, user_of
from zerolab.kube import Kube
from zerolab.training.contract import checkpoint_files, resume_rules
from zerolab.training.contract.folder import CHECKPOINT_FOLDER, CONTRACT_FOLDER, RESULT_FILE
from zerolab.training.contract.spec import Contract, RunSpec
from zerolab.training.errors import RunError


@dataclass(frozen=True)
class Origin:
    ref: Ref
    step: int


def on_lab(kube: Kube, files: Files, contract: Contract, which: str) -> Origin:
    """`which` is a run, for its newest submission that has a checkpoint, or a submission's id."""

    def steps(ref: Ref) -> list[int]:
        folder = f"{ref.folder}/{CHECKPOINT_FOLDER}"
        names = [entry.name for entry in files.listing(folder)] if files.stat(folder) else []
        whole = (n for n in names if checkpoint_files.is_checkpoint(n))
        return [
            checkpoint_files.step_of(Path(n))
            for n in whole
            if files.stat(f"{folder}/{n}/{checkpoint_files.COMPLETE}")
        ]

    user = whoami(kube)
    refs = [r for r in find_submissions(files, which) if r.id == which or user_of(files, r) == user]
    if not refs:
        raise ZerolabError(
            f"the submissions of {which} are someone else's", "name one by id, with --resume-from"
        )
    return _choose(refs, which, contract, steps, lambda r: look(kube, files, r).ended, files.tail)


def here(root: Path, contract: Contract, which: str, ended: Callable[[Ref], bool]) -> Origin:
    def steps(ref: Ref) -> list[int]:
        return list(
            map(
                checkpoint_files.step_of,
                checkpoint_files.complete(Path(ref.folder, CHECKPOINT_FOLDER)),
            )
        )

    folders = (folder.parent for folder in root.glob(f"*/*/{CONTRACT_FOLDER}"))
    refs = [Ref(f.parent.name, f.name, str(root)) for f in folders]
    refs = sorted((ref for ref in refs if which in (ref.run, ref.id)), key=lambda ref: ref.id)
    if not refs:
        raise UsageError(f"{root} has no submission of {which}", "train without --resume")
    return _choose(refs, which, contract, steps, ended, read_here)


def _choose(
    refs: list[Ref],
    which: str,
    contract: Contract,
    steps: Callable[[Ref], list[int]],
    ended: Callable[[Ref], bool],
    read: Callable[[str], bytes],
) -> Origin:
    for ref in reversed(refs):
        if not ended(ref):
            raise ZerolabError(f"{ref.run} {ref.id} has not ended", "wait for it, or stop it first")
        if found := steps(ref):
            run, config = (
                json.loads(read(f"{ref.folder}/{CONTRACT_FOLDER}/{name}"))
                for name in ("run.json", "ds_config.json")
            )
            try:
                resume_rules.check(old := Contract(RunSpec(**run), config), contract)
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
            return Origin(ref, max(found))
    raise ZerolabError(f"{which} has no checkpoint to resume", "train without --resume")

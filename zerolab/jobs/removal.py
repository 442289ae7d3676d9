"""What may be deleted or replaced on the lab's storage."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.backends.base import Backend
from zerolab.jobs.storage.files import shared_path
from zerolab.jobs.storage.model_cache import OWN_MODELS, SHARED_MODELS
from zerolab.jobs.submissions import Ref, submitted_run
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import SHARED
from zerolab.models.lock import is_hub_name, is_shared
from zerolab.plan.spaces import COMMON, MEMBERS, MODELS, owner_of, seen_by


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list)):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)


def _paths_of(backend: Backend, ref: Ref) -> set[str]:
    """What it reads, and not what it was copied from."""
    run = submitted_run(backend.files, ref)
    parts = [run.get(key) for key in ("submission", "serving", "comparison")]
    paths = {ref.folder, *filter(is_shared, _texts(parts))}
    # A model that is evaluated needs its base and its token files.
    if trained := (run.get("comparison") or {}).get("folder"):
        folder = PurePosixPath(seen_by(backend.user, ref.user, trained))
        origin = Ref(folder.parent.name, folder.name, str(folder.parent.parent), ref.user)
        paths |= set(
            filter(is_shared, _texts(submitted_run(backend.files, origin).get("submission")))
        )
    return {path if path == ref.folder else seen_by(backend.user, ref.user, path) for path in paths}


def require_unneeded(backend: Backend, paths: list[str]) -> None:
    """Raises if one of them is, holds or is a part of what a job that runs or waits needs."""
    real = {path: PurePosixPath(backend.files.ask("place", path=path)["path"]) for path in paths}
    for ref in backend.active() if paths else ():
        for needed in map(PurePosixPath, _paths_of(backend, ref)):
            for path, place in real.items():
                if place.is_relative_to(needed) or needed.is_relative_to(place):
                    raise ZerolabError(
                        f"{ref.run} {ref.id} needs {path}", "wait for that job, or stop it first"
                    )


def find_removable(backend: Backend, word: str) -> list[str]:
    """`word` is a path, a run, a submission's id or a hub model."""
    if not word.strip():
        raise UsageError("an empty name deletes nothing")
    path = shared_path(word)
    meanings = {"a path": [path] if backend.files.ask("place", path=path)["exists"] else []}
    if not word.startswith("/"):
        refs = [
            ref
            for ref in backend.submissions(None)
            if word == ref.id or (word == ref.run and backend.is_own(ref))
        ]
        meanings["a run"] = [ref.folder for ref in refs]
        cached = (f"{cache}/{word.replace('/', '--')}" for cache in (OWN_MODELS, SHARED_MODELS))
        found = list(filter(backend.files.stat, cached)) if is_hub_name(word) else []
        meanings["a cached model"] = found if backend.user == ADMINISTRATOR else found[:1]
    meanings = {kind: paths for kind, paths in meanings.items() if paths}
    if not meanings:
        fix = "see `zerolab ls` and `zerolab status`"
        raise UsageError(f"{word} is no file, run or cached model of yours", fix)
    if len(meanings) > 1:
        choice = " or ".join(paths[0] for paths in meanings.values())
        raise UsageError(
            f"{word} is both {' and '.join(meanings)}", f"give its whole path: {choice}"
        )
    [paths] = meanings.values()
    for path in paths:
        _require_own(path, backend.user)
    return paths


def _require_own(path: str, user: str) -> None:
    top, *rest = PurePosixPath(path).relative_to(SHARED).parts or ("",)
    is_place = top in ("", COMMON, MODELS) or (top == MEMBERS and user == ADMINISTRATOR)
    if top == ".layout" or (is_place and len(rest) <= (top != MODELS)):
        raise UsageError(f"{path} is a part of the lab, and stays", "name what is in it")
    if user not in (ADMINISTRATOR, owner := owner_of(path, user)):
        raise ZerolabError(f"{path} belongs to {owner}", "only they can delete it")

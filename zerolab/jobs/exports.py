"""Finds the model that is to be served: a submission's export, or a model's own folder."""

import json
import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.connect import whoami
from zerolab.jobs.files import Files, read_here, shared_path
from zerolab.jobs.history import find_here
from zerolab.jobs.submissions import Ref, find_submissions, user_of
from zerolab.kube import Kube
from zerolab.lab.fields import name_like
from zerolab.models.lock import Model, model_of_config
from zerolab.training.contract.folder import CONTRACT_FOLDER, RESULT_FILE
from zerolab.training.contract.results import Result
from zerolab.training.contract.spec import RunSpec
from zerolab.training.errors import RunError
from zerolab.training.model import download

Read = Callable[[str], bytes]
"""A file's content, or nothing if there is none."""


@dataclass(frozen=True)
class Export:
    name: str
    model: Model
    model_path: str
    adapter_path: str | None = None


def on_lab(kube: Kube, files: Files, which: str) -> Export:
    """`which` is a run, a submission's id, or a folder on /shared."""
    if "/" in which:
        return _folder(shared_path(which), files.tail)
    user, refs = whoami(kube), find_submissions(files, which)
    own = [ref for ref in refs if user_of(files, ref) == user]
    return _newest(own or refs, files.tail)


def here(root: Path, which: str) -> Export:
    """`which` is a run under `root`, a submission's id or folder, or a model's folder."""
    given = Path(which).expanduser().absolute()
    is_model = any((given / name).is_file() for name in ("config.json", "adapter_config.json"))
    if is_model and ("/" in which or not (root / which).is_dir()):
        return _folder(str(given), read_here)
    newest = find_here(root, which)
    if which != newest.run:
        return _newest([newest], read_here)
    folders = sorted(Path(newest.folder).parent.glob(f"*/{CONTRACT_FOLDER}"))
    return _newest([Ref(newest.run, f.parent.name, newest.root) for f in folders], read_here)


def _newest(refs: list[Ref], read: Read) -> Export:
    """Of those that have succeeded. A trial exports nothing."""
    for ref in reversed(refs):
        ended = read(f"{ref.folder}/{RESULT_FILE}")
        if not ended or (result := Result.model_validate_json(ended)).status != "succeeded":
            continue
        run = RunSpec.model_validate_json(read(f"{ref.folder}/{CONTRACT_FOLDER}/run.json"))
        assert run.submission
        if run.submission.trial:
            continue
        folder = f"{ref.folder}/{result.export}"
        if not (run.lora and not run.lora.merge and not run.script):
            return _folder(folder, read, ref.run)
        if run.model.kind == "config":
            raise ZerolabError(
                f"{ref.run} has adapters for random weights, which were not kept",
                "train it with lora.merge: true",
            )
        try:
            base = run.submission.model_path or str(download.download(run.model))
        except RunError as error:
            raise ZerolabError(f"{ref.run} is an adapter, and zerolab {error}") from None
        return Export(ref.run, _folder(base, read).model, base, folder)
    raise ZerolabError(
        f"no submission of {refs[-1].run} has succeeded, so there is no model to serve",
        "train it to its end first",
    )


def _folder(folder: str, read: Read, name: str | None = None) -> Export:
    if not (text := read(file := f"{folder}/config.json")):
        if read(f"{folder}/adapter_config.json"):
            raise UsageError(f"{folder} is an adapter without its model", "name its run instead")
        raise UsageError(
            f"{folder} has no config.json", "name the folder that save_pretrained wrote"
        )
    try:
        config = json.loads(text)
    except ValueError as error:
        raise UsageError(f"{file} is not JSON: {error}", "mend it, or copy it afresh") from None
    name = name or name_like(posixpath.basename(folder))
    return Export(name, model_of_config(file, config), folder)

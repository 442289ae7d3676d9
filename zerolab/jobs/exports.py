"""Finds the model that is to be served: a submission's export, or a model's own folder."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass

from zerolab.errors import UsageError, ZerolabError
from zerolab.jobs.backends.base import Backend
from zerolab.jobs.submissions import Ref
from zerolab.lab.fields import name_like
from zerolab.models.lock import model_of_files, with_profile
from zerolab.models.model import Model
from zerolab.training.contract.folder import ADAPTER_FOLDER, CONTRACT_FOLDER, RESULT_FILE
from zerolab.training.contract.formats import read_job
from zerolab.training.contract.results import Result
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


def find_export(backend: Backend, which: str) -> Export:
    """`which` is a run, a submission or a model's folder."""
    if folder := backend.model_folder(which):
        return _folder(folder, backend.files.tail)
    backend.newest(which)  # refuses the name of a sweep
    refs = backend.submissions(which)
    return _newest(list(filter(backend.is_own, refs)) or refs, backend.files.tail)


def _newest(refs: list[Ref], read: Read) -> Export:
    """The export of the newest submission that has succeeded. A trial exports nothing."""
    for ref in reversed(refs):
        ended = read(f"{ref.folder}/{RESULT_FILE}")
        if not ended or (result := Result.model_validate_json(ended)).status != "succeeded":
            continue
        run = read_job(read(f"{ref.folder}/{CONTRACT_FOLDER}/run.json"))
        assert run.submission
        if run.submission.trial:
            continue
        folder = f"{ref.folder}/{result.export}"
        if run.export != ADAPTER_FOLDER:
            return _folder(folder, read, ref.run)
        if run.inputs.model.kind == "config":
            raise ZerolabError(
                f"{ref.run} has adapters for random weights, which were not kept",
                "train it with lora.merge: true",
            )
        try:
            base = run.submission.model_path or str(download.download(run.inputs.model))
        except RunError as error:
            raise ZerolabError(f"{ref.run} is an adapter, and zerolab {error}") from None
        return Export(ref.run, model_in(base, read), base, folder)
    raise ZerolabError(
        f"no submission of {refs[-1].run} has succeeded, so there is no model to serve",
        "train it to its end first",
    )


def _folder(folder: str, read: Read, name: str | None = None) -> Export:
    return Export(name or name_like(posixpath.basename(folder)), model_in(folder, read), folder)


def model_in(folder: str, read: Read) -> Model:
    if not (text := read(file := f"{folder}/config.json")):
        if read(f"{folder}/adapter_config.json"):
            raise UsageError(f"{folder} is an adapter without its model", "name its run instead")
        raise UsageError(
            f"{folder} has no config.json", "name the folder that save_pretrained wrote"
        )
    return with_profile(file, model_of_files(folder, file, text, lambda _: b""), {}, False)

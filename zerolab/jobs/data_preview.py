"""Runs the code that tokenises a run's data on this computer, without weights."""

import importlib.util
import posixpath
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from zerolab.errors import UnreachableError, UsageError
from zerolab.jobs.planned import PlannedRun
from zerolab.jobs.storage import inputs, transfer
from zerolab.jobs.storage.chat_templates import read_template
from zerolab.models.lock import is_shared
from zerolab.training.contract.folder import CONTRACT_FOLDER
from zerolab.training.contract.preview import PREVIEW_FILE, Preview, Request
from zerolab.training.contract.records import ChatTemplate, Submission
from zerolab.training.errors import RunError
from zerolab.training.model.download import SMALL_FILES, download_small_files


def preview_data(
    planned: PlannedRun, samples: int, most_rows: int | None, progress: transfer.Progress
) -> Preview:
    if not planned.run.contract.run.inputs.holds_rows:
        raise UsageError("a script reads its data itself", "name a run of zerolab's own loop")
    if not importlib.util.find_spec("transformers"):
        raise UsageError(
            "`zerolab data` needs the model's tokenizer, and so transformers",
            "pip install transformers datasets; torch is not needed",
        )
    limit = planned.run.request.model.max_length
    request = Request(samples=samples, most_rows=most_rows, model_limit=limit)
    with tempfile.TemporaryDirectory(prefix="zerolab-") as name:
        folder = Path(name)
        submission = _Fetcher(planned, folder, progress).submission()
        planned.run.contract.with_run(submission=submission).write(folder / CONTRACT_FOLDER)
        # A process of its own, so that no command loads the training libraries.
        command = [sys.executable, "-m", "zerolab.training.data.preview"]
        command += [str(folder / CONTRACT_FOLDER), request.model_dump_json()]
        ended = subprocess.run(command, capture_output=True, text=True, check=False)
        if ended.returncode:
            cause = ended.stderr.strip().rpartition("\n")[2] or f"status {ended.returncode}"
            raise UnreachableError(f"the data could not be tokenised here: {cause}")
        # Files from the lab were read under another name.
        text = (folder / PREVIEW_FILE).read_text("utf-8").replace(str(folder / "lab"), "")
    return Preview.model_validate_json(text)


class _Fetcher:
    """Copies here what the run names on the lab's storage."""

    def __init__(self, planned: PlannedRun, folder: Path, progress: transfer.Progress) -> None:
        self._planned, self._folder, self._progress = planned, folder, progress
        self._run = planned.run.contract.run.inputs

    def submission(self) -> Submission:
        paths = {
            key: self._copy(entry.path)
            if self._is_in_lab(entry.path)
            else inputs.data_here(self._planned.file, self._run, key, entry, check_rows=False)
            for key, entry in inputs.data_entries(self._run).items()
        }
        return Submission(
            id="preview",
            folder=str(self._folder),
            model_path=self._model(),
            chat_template=self._template(),
            **inputs.data_paths_of(paths),
        )

    def _is_in_lab(self, written: str) -> bool:
        return self._planned.target.lab is not None and is_shared(written)

    def _copy(self, path: str) -> str:
        target = f"{self._folder}/lab{posixpath.normpath(path)}"
        with self._planned.target.open() as backend:
            transfer.get(backend.files, path, target, True, self._progress)
        return target

    def _template(self) -> ChatTemplate | None:
        if not self._is_in_lab(self._run.chat_template or ""):
            return read_template(None, self._planned.file, self._run)
        with self._planned.target.open() as backend:
            return read_template(backend.files, self._planned.file, self._run)

    def _model(self) -> str:
        model = self._run.model
        if model.kind == "hub":
            try:
                return str(download_small_files(model.name, model.revision))
            except RunError as error:
                raise UnreachableError(str(error)) from None
        if not self._is_in_lab(model.name):
            return str(inputs.local_model(self._planned.file, self._run, needs_weights=False))
        folder = posixpath.dirname(model.name) if model.kind == "config" else model.name
        with self._planned.target.open() as backend:
            for entry in backend.files.listing(folder):
                if any(fnmatch(entry.name, pattern) for pattern in SMALL_FILES):
                    path = posixpath.normpath(f"{folder}/{entry.name}")
                    target = f"{self._folder}/lab{path}"
                    transfer.get(backend.files, path, target, True, self._progress)
        return f"{self._folder}/lab{posixpath.normpath(model.name)}"

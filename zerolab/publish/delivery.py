"""Brings a submission's export to this computer, and from there to where it is wanted."""

import contextlib
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from zerolab.jobs.backends.base import Backend
from zerolab.jobs.backends.local.backend import LocalBackend
from zerolab.jobs.storage.transfer import Progress, get
from zerolab.jobs.submissions import State, training_contract
from zerolab.publish import hub, ollama
from zerolab.publish.model_card import model_card

_OLLAMA_FOLDER = "ollama"


def _source(state: State) -> str:
    return f"{state.ref.folder}/{state.export}"


@contextlib.contextmanager
def _copied(backend: Backend, state: State, to: Path, progress: Progress) -> Iterator[Path]:
    """A draft, which becomes `to` if all goes well."""
    to.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=to.parent, prefix=".partial-") as work:
        draft = Path(work, "model")
        if not isinstance(backend, LocalBackend):
            get(backend.files, _source(state), str(draft), False, progress)
        elif to.is_relative_to(state.ref.folder):
            shutil.copytree(_source(state), draft, copy_function=os.link)
        else:
            shutil.copytree(_source(state), draft)
        yield draft
        draft.rename(to)


def copy(backend: Backend, state: State, to: Path, progress: Progress) -> Path:
    with _copied(backend, state, to := to.absolute(), progress):
        return to


def for_ollama(backend: Backend, state: State, to: Path | None, progress: Progress) -> Path:
    """By default beside the export, or for a lab's in the working folder."""
    context = training_contract(backend.files, state.ref).run.sequence_length
    files = ollama.files_for(lambda name: backend.files.tail(f"{_source(state)}/{name}"), context)
    if to is None and isinstance(backend, LocalBackend):
        to = Path(state.ref.folder, _OLLAMA_FOLDER)
    to = (to or Path(f"{state.ref.run}-{state.ref.id}-{_OLLAMA_FOLDER}")).absolute()
    if not (to / ollama.MODELFILE).exists():
        with _copied(backend, state, to, progress) as draft:
            for name, text in files.items():
                (draft / name).unlink(missing_ok=True)  # it may be a link to the export's own
                (draft / name).write_text(text, "utf-8")
    return to


def ollama_command(state: State, folder: Path) -> str:
    return shlex.join(["ollama", "create", state.ref.run, "-f", str(folder / ollama.MODELFILE)])


def to_hub(
    backend: Backend, state: State, copied: Path | None, name: str, public: bool, progress: Progress
) -> str:
    """`copied` is where it is on this computer already, if anywhere. Returns its address."""
    card = model_card(name, state, training_contract(backend.files, state.ref))
    if copied or isinstance(backend, LocalBackend):
        return hub.push(copied or Path(_source(state)), card, name, public)
    # Not under /tmp, which is often too small for a model.
    with tempfile.TemporaryDirectory(dir=".", prefix=".partial-") as work:
        return hub.push(copy(backend, state, Path(work, "model"), progress), card, name, public)

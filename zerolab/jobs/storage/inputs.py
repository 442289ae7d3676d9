"""A run's model, data and code: checked before anything starts, and put where pods read them."""

import hashlib
import posixpath
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

from zerolab.cache import fingerprint
from zerolab.errors import ZerolabError
from zerolab.jobs.storage.chat_templates import read_template
from zerolab.jobs.storage.files import Files, LocalFiles
from zerolab.jobs.storage.model_cache import model_files, place_hub_model
from zerolab.jobs.storage.snapshots import UPLOADS, snapshot
from zerolab.jobs.storage.syntax import require_syntax
from zerolab.jobs.storage.transfer import Progress, upload, upload_folder
from zerolab.jobs.storage.workdir import files_to_copy, find_workdir, shared_files_to_copy
from zerolab.lab.stack import SHARED, Stack
from zerolab.models.lock import is_shared, model_of_files, with_profile
from zerolab.models.model import Model
from zerolab.training.contract.data_settings import DataEntry
from zerolab.training.contract.jobs import Inputs, Job
from zerolab.training.data.hub_names import WAY_AROUND_HUB, hub_name
from zerolab.training.data.validate import check_file
from zerolab.training.errors import BadValueError, RunError
from zerolab.training.model import download
from zerolab.training.model.adapter_config import (
    ADAPTER_FILES,
    CONFIG_FILE,
    adapter_settings,
    require_settings,
)

TOKEN_CACHE = f"{SHARED}/cache/tokens"
TOKEN_CACHE_HERE = ".cache/tokens"
_TOKENIZER_FILES = {"tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json"}


def find_here(stack: Stack, run: Inputs, root: Path) -> dict[str, Any]:
    """The paths of a `Submission` on this computer. `root` is where runs go."""
    found = {key: data_here(stack, run, key, entry) for key, entry in data_entries(run).items()}
    code = {}
    if run.code:
        own = find_workdir(stack, run)
        code = {"code_path": str(own.folder), "script_path": str(own.folder / own.script)}
    return {
        **code,
        **data_paths_of(found),
        **_template(None, stack, run),
        "adapter_path": run.adapter and str(_find_adapter(LocalFiles(), stack, run)),
        "model_path": None if run.model.kind == "hub" else str(local_model(stack, run)),
        "cache_folder": str(root / TOKEN_CACHE_HERE),
    }


def check(files: Files, stack: Stack, run: Inputs) -> None:
    """All that `place` would refuse of the run's own files, with nothing copied."""
    for key, entry in data_entries(run).items():
        _find_data(files, stack, run, key, entry)
    read_template(files, stack, run)
    if run.adapter:
        _find_adapter(files, stack, run)
    if run.code and not _shared_code(files, stack, run):
        files_to_copy(find_workdir(stack, run), stack.run_path(run.name))
    if run.model.kind != "hub":
        _find_model(files, stack, run)


def _key(stack: Stack, run: Inputs, key: str) -> str:
    return stack.run_path(run.name).key(key)


def data_entries(run: Inputs) -> dict[str, DataEntry]:
    """By the key that names each."""
    keys = [f"data.{index}" for index in range(len(run.data))] if run.data[1:] else ["data"]
    evaluated = {"eval_data": run.eval_data} if run.eval_data else {}
    return dict(zip(keys, run.data, strict=False)) | evaluated


def data_paths_of(found: dict[str, str]) -> dict[str, Any]:
    """The fields of a `Submission`, from a path for each of `data_entries`."""
    several = tuple(path for key, path in found.items() if key.startswith("data."))
    return {"data_path": several or found.get("data", ""), "eval_data_path": found.get("eval_data")}


def _template(files: Files | None, stack: Stack, run: Inputs) -> dict[str, Any]:
    template = read_template(files, stack, run)
    return {"chat_template": template} if template else {}


def place(
    files: Files, stack: Stack, run: Inputs, progress: Progress, has_token: bool = False
) -> dict[str, Any]:
    """The paths of a `Submission` on the lab's storage, none of which is ever written again.

    `has_token` says whether the job gets a hub token.
    """
    # All are checked before any is uploaded.
    found = {k: _find_data(files, stack, run, k, entry) for k, entry in data_entries(run).items()}
    template = _template(files, stack, run)
    adapter = _place_adapter(files, stack, run, progress) if run.adapter else None
    code = _place_code(files, stack, run, progress) if run.code else {}
    paths = data_paths_of({key: _upload_data(files, data, progress) for key, data in found.items()})
    model = _place_model(files, stack, run, has_token, progress) if run.model.name else None
    others = {"model_path": model, "adapter_path": adapter, "cache_folder": TOKEN_CACHE}
    return {**paths, **template, **code, **others}


def as_resumed(files: Files, run: Inputs, before: Job) -> Inputs:
    """With the copies that the earlier submission had of its files on /shared, while they exist."""
    placed, old = before.submission, before.inputs
    assert placed
    written = [e.path for e in old.data] + [
        old.eval_data.path if old.eval_data else None,
        old.model.name,
        old.adapter,
    ]
    copies = [*placed.data_paths, placed.eval_data_path, placed.model_path, placed.adapter_path]
    kept = {
        a: b
        for a, b in zip(written, copies, strict=True)
        if a and b and is_shared(a) and files.stat(b)
    }

    def entry(given: DataEntry) -> DataEntry:
        return given.model_copy(update={"path": kept.get(given.path, given.path)})

    return replace(
        run,
        data=tuple(map(entry, run.data)),
        eval_data=run.eval_data and entry(run.eval_data),
        model=run.model.model_copy(update={"name": kept.get(run.model.name, run.model.name)}),
        lora=run.lora
        and run.lora.model_copy(update={"adapter": kept.get(run.adapter or "", run.adapter)}),
    )


def _find_adapter(files: Files, stack: Stack, run: Inputs) -> str | Path:
    """Like `_find_data`. The plan has read one on this computer."""
    assert run.adapter and run.lora
    if not is_shared(run.adapter):
        return stack.local_path(run.adapter)
    place = f"{_key(stack, run, 'lora.adapter')}: {run.adapter}"
    if missing := [name for name in ADAPTER_FILES if not files.stat(f"{run.adapter}/{name}")]:
        raise ZerolabError(f"{place} has no {missing[0]}", "name a run's adapter/ folder")
    try:
        require_settings(run.lora, adapter_settings(files.tail(f"{run.adapter}/{CONFIG_FILE}")))
    except BadValueError as error:
        raise ZerolabError(f"{place}: {error}", error.fix) from None
    return run.adapter


def _place_adapter(files: Files, stack: Stack, run: Inputs, progress: Progress) -> str:
    if isinstance(folder := _find_adapter(files, stack, run), str):
        return snapshot(
            files, folder, progress, [e for e in files.listing(folder) if e.name in ADAPTER_FILES]
        )
    return _upload_once(files, [folder / name for name in ADAPTER_FILES], folder.name, progress)


def _shared_code(files: Files, stack: Stack, run: Inputs) -> dict[str, str] | None:
    """None if the script is on this computer."""
    assert run.code
    script, folder = run.code.path, run.code.workdir
    if not (is_shared(script) or is_shared(folder or "")):
        return None
    script = posixpath.join(folder or "", script)
    if not (is_shared(folder or script) and files.stat(script)):
        raise ZerolabError(
            f"{_key(stack, run, 'script')}: there is no file {script} on the lab's storage",
            "copy it there with `zerolab put`, or give both script and workdir as paths here",
        )
    require_syntax(files.tail(script), _key(stack, run, "script"), script)
    return {"code_path": folder or posixpath.dirname(script), "script_path": script}


def _place_code(files: Files, stack: Stack, run: Inputs, progress: Progress) -> dict[str, str]:
    """A copy for each submission, so that editing the code changes no job that waits."""
    if shared := _shared_code(files, stack, run):
        folder, script = shared["code_path"], shared["script_path"]
        entries = shared_files_to_copy(files, folder, script, stack.run_path(run.name))
        copy = snapshot(files, folder, progress, entries)
        return {"code_path": copy, "script_path": f"{copy}/{posixpath.relpath(script, folder)}"}
    workdir = find_workdir(stack, run)
    sources = files_to_copy(workdir, stack.run_path(run.name))
    target = f"{UPLOADS}/code-{secrets.token_hex(8)}"
    with files.drafting(target) as draft:
        pairs = [(workdir.folder / file, f"{draft}/{file.as_posix()}") for file in sources]
        upload(files, pairs, workdir.folder.name, progress)
    return {"code_path": target, "script_path": f"{target}/{workdir.script.as_posix()}"}


def data_here(
    stack: Stack, run: Inputs, key: str, entry: DataEntry, check_rows: bool = True
) -> str:
    """A hub data set's name, or a file's path on this computer."""
    on_hub = _hub_data(stack, run, key, entry.path)
    return on_hub or str(_local_data(stack, run, key, entry, check_rows))


def _local_data(
    stack: Stack, run: Inputs, key: str, entry: DataEntry, check_rows: bool = True
) -> Path:
    file = stack.local_path(entry.path)
    check_rows = check_rows and run.holds_rows and not run.resumes
    if not check_rows and not file.is_file():
        raise ZerolabError(f"{_key(stack, run, key)}: there is no file {file}", "correct the path")
    try:
        if check_rows:
            check_file(file, entry, run.method)
    except RunError as error:
        raise ZerolabError(f"{_key(stack, run, key)}: {error}") from None
    return file


def _hub_data(stack: Stack, run: Inputs, key: str, written: str) -> str | None:
    if not hub_name(written):
        return None
    if stack.local_path(written).exists():
        raise ZerolabError(
            f"{_key(stack, run, key)}: {written} reads as the name of a data set on the hub, "
            f"but {stack.local_path(written)} exists too",
            f"name one file, with a suffix like .jsonl, or write hf://datasets/{written}",
        )
    return written


def local_model(stack: Stack, run: Inputs, needs_weights: bool = True) -> Path:
    path = stack.local_path(run.model.name)
    folder = path.parent if run.model.kind == "config" else path
    _check_model(stack, run, str(folder), [file.name for file in folder.glob("*")], needs_weights)
    return path


def _check_model(
    stack: Stack, run: Inputs, folder: str, names: list[str], needs_weights: bool = True
) -> None:
    place = f"{_key(stack, run, 'model')}: {folder}"
    config = posixpath.basename(run.model.name) if run.model.kind == "config" else "config.json"
    if config not in names:
        raise ZerolabError(f"{place} has no {config}", "correct the path, or copy the model there")
    if not _TOKENIZER_FILES.intersection(names):
        raise ZerolabError(f"{place} has no tokenizer", "put a tokenizer's files beside the config")
    weights = [
        name for name in download.needed_files(names) if name.endswith((".safetensors", ".bin"))
    ]
    if run.model.kind == "folder" and needs_weights and not weights:
        raise ZerolabError(
            f"{place} has no weights", "name its config.json to start from random ones"
        )


def _find_data(files: Files, stack: Stack, run: Inputs, key: str, data: DataEntry) -> str | Path:
    """What pods can read as it is, or a file on this computer."""
    from huggingface_hub import constants

    written = data.path
    if _hub_data(stack, run, key, written) and (name := hub_name(written)):
        url = f"{constants.ENDPOINT}/api/datasets/{name.repository}"
        if not files.ask("reaches", url=url)["reached"]:
            raise ZerolabError(
                f"{_key(stack, run, key)}: the lab's pods cannot reach {url}",
                f"check the name, and their way to the hub; {WAY_AROUND_HUB}",
            )
        return written
    if not is_shared(written):
        return _local_data(stack, run, key, data)
    if not (entry := files.stat(written)) or (entry.folder and run.holds_rows):
        raise ZerolabError(
            f"{_key(stack, run, key)}: there is no file {written} on the lab's storage",
            f"copy it there: zerolab put {stack.name} FILE {written}",
        )
    return written


def _upload_data(files: Files, data: str | Path, progress: Progress) -> str:
    if isinstance(data, str):
        return snapshot(files, data, progress) if is_shared(data) else data
    with data.open("rb") as stream:
        target = f"{UPLOADS}/{hashlib.file_digest(stream, 'sha256').hexdigest()[:16]}/{data.name}"
    if not files.stat(target):
        upload(files, [(data, target)], data.name, progress)
    return target


def _find_model(files: Files, stack: Stack, run: Inputs) -> str | Path:
    """Like `_find_data`, for a model that is not on the hub."""
    model = run.model
    if not is_shared(model.name):
        return local_model(stack, run)
    remote = posixpath.dirname(model.name) if model.kind == "config" else model.name
    _check_model(
        stack, run, remote, [e.name for e in files.listing(remote)] if files.stat(remote) else []
    )
    return model.name


def read_shared_model(files: Files, stack: Stack, run: Inputs) -> Model:
    """A model under /shared, with its shape."""
    name = str(_find_model(files, stack, run))
    file = name if run.model.kind == "config" else f"{name}/config.json"

    def read(beside: str) -> bytes:
        return files.tail(posixpath.join(posixpath.dirname(file), beside))

    return with_profile(name, model_of_files(name, file, files.tail(file), read), {}, True)


def _place_model(
    files: Files, stack: Stack, run: Inputs, has_token: bool, progress: Progress
) -> str:
    model = run.model
    if model.kind == "hub":
        return place_hub_model(files, model, has_token, progress)
    path = _find_model(files, stack, run)
    folder, name = posixpath.split(path) if model.kind == "config" else (str(path), "")
    if isinstance(path, str):
        entries = [entry for entry in files.listing(folder) if not entry.folder]
        needed = download.needed_files(entry.name for entry in entries)
        target = snapshot(files, folder, progress, [e for e in entries if e.name in needed])
    else:
        target = _upload_once(files, model_files(Path(folder)), model.name, progress)
    return posixpath.join(target, name) if name else target


def _upload_once(files: Files, sources: list[Path], label: str, progress: Progress) -> str:
    """Files of one folder. Returns the folder that they are in on the lab."""
    state = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sources]
    target = f"{UPLOADS}/{fingerprint(sources[0].parent, state)}"
    if not files.stat(target):
        upload_folder(files, sources, target, label, progress)
    return target

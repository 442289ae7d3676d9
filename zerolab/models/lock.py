"""What a run's `model` refers to. A hub model is read once, and any model profiled once."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from zerolab.errors import UnreachableError, UsageError, ZerolabError
from zerolab.lab.problems import Problem
from zerolab.lab.run_schema import Run
from zerolab.lab.schema import Lab
from zerolab.lab.stack import SHARED, Stack
from zerolab.models.hub import HubModel, ask_hub
from zerolab.models.model import Model
from zerolab.models.shapes import Profiled, Refusal
from zerolab.models.tokenizer import Read, beside, read_tokenizer
from zerolab.training.model.adapter_config import CONFIG_FILE

MAX_CONFIG_BYTES = 2**22
PROFILE_VERSION = 3
"""Raise it when the loop or a pinned library changes what a model keeps."""
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

Profiles = dict[str, Profiled]


class _LockFile(BaseModel):
    format_version: Literal[1] = 1
    models: dict[str, HubModel] = {}
    profiles: Profiles = {}
    """By a digest of the config."""


def is_shared(written: str) -> bool:
    return PurePosixPath(written).is_relative_to(SHARED)


def is_hub_name(written: str) -> bool:
    return bool(_HUB_NAME.fullmatch(written))


def resolve_models(
    lab: Lab, stack: Stack, may_set_up: bool = False
) -> tuple[dict[str, Model], list[Problem], list[str]]:
    """Each run's model, the problems, and notes. `may_set_up` allows installing torch."""
    lock = _read_lock(stack.lock_file)
    before = dict(lock.models), dict(lock.profiles)
    models, problems = {}, []
    resolved: dict[tuple[str, str | None], Model] = {}
    for name, run in lab.runs.items():
        models[name] = Model("hub", run.revision)
        if not run.model:
            continue
        try:
            if (key := (run.model, run.revision)) not in resolved:
                model = _model_of_run(run, stack, lock)
                resolved[key] = with_profile(run.model, model, lock.profiles, may_set_up)
            models[name] = resolved[key]
        except ZerolabError as error:
            key_path = stack.run_path(lab.written_name(name)).key("model")
            problems.append(Problem(key_path, error.message, error.fix))
    return (
        models,
        problems,
        _write_lock(stack, lock) if (lock.models, lock.profiles) != before else [],
    )


def _model_of_run(run: Run, stack: Stack, lock: _LockFile) -> Model:
    if is_shared(run.model) and not run.revision:
        return Model("config" if run.model.lower().endswith(".json") else "folder")
    if _is_path(run.model, stack.local_path):
        return _model_on_disk(run.model, run.revision, stack.local_path(run.model))
    key = f"{run.model}@{run.revision}" if run.revision else run.model
    try:
        if key not in lock.models:
            lock.models[key] = ask_hub(run.model, run.revision)
    except UnreachableError as error:
        fix = "check its spelling, HF_TOKEN and the connection"
        refusal = Refusal(f"it is not locked yet, and {error.message}", fix, is_certain=False)
        return Model("hub", run.revision, profiled=Profiled(refusal=refusal))
    if run.data_format == "chat" and not lock.models[key].tokenizer:
        with contextlib.suppress(ZerolabError):  # the run itself looks before it loads a weight
            lock.models[key] = ask_hub(run.model, lock.models[key].revision)
    return _model_on_hub(lock.models[key])


def _model_on_hub(found: HubModel) -> Model:
    return Model("hub", found.revision, found.config, found.tokenizer)


def read_model(written: str, revision: str | None = None, folder: Path | None = None) -> Model:
    """For a command without a stack, so nothing is locked. Relative paths start at `folder`."""

    def local_path(path: str) -> Path:
        return (folder or Path()) / os.path.expanduser(path)

    if _is_path(written, local_path):
        return _model_on_disk(written, revision, local_path(written))
    try:
        return _model_on_hub(ask_hub(written, revision))
    except UnreachableError as error:
        raise UnreachableError(
            f"{written} is no folder here, and {error.message}",
            "check its spelling, HF_TOKEN and the connection, or give its config.json",
        ) from None


def resolve_model(written: str, may_set_up: bool = False) -> Model:
    """`read_model`, with its shape."""
    return with_profile(written, read_model(written), {}, may_set_up)


def with_profile(written: str, model: Model, profiles: Profiles, may_set_up: bool) -> Model:
    """Raises if the config makes no model. A new profile is added to `profiles`."""
    try:
        if not model.config or model.refusal or model.shape:
            return model
    except ZerolabError as error:
        raise ZerolabError(f"in the config of {written}, {error.message}", error.fix) from None
    text = json.dumps([PROFILE_VERSION, model.config], sort_keys=True)
    if (digest := hashlib.sha256(text.encode()).hexdigest()[:16]) not in profiles:
        from zerolab.models.tracer import trace  # slow to import

        try:
            profiles[digest] = trace(written, model.config, may_set_up)
        except UnreachableError as error:
            refusal = Refusal(error.message, error.fix, is_certain=False)
            return replace(model, profiled=Profiled(refusal=refusal))
    return replace(model, profiled=profiles[digest])


def _is_path(written: str, local_path: Callable[[str], Path]) -> bool:
    if written.lower().endswith(".json") or not is_hub_name(written):
        return True
    return (local_path(written) / "config.json").is_file()


def _model_on_disk(written: str, revision: str | None, path: Path) -> Model:
    if "://" in written:
        name = "/".join(written.split("/")[3:5])
        raise UsageError(f"{written} is a web address", f"use the hub name alone: {name}")
    if revision:
        raise UsageError(f"{written} is a path, which has no revisions", "remove `revision`")
    file = path if written.lower().endswith(".json") else path / "config.json"
    try:
        with file.open("rb") as stream:
            return model_of_files(written, str(file), stream.read(MAX_CONFIG_BYTES), beside(file))
    except OSError as error:
        if (path / CONFIG_FILE).exists():
            fix = f"name its base as the model, and go on with lora: {{adapter: {written}}}"
            raise UsageError(f"{written} is an adapter, and not a whole model", fix) from None
        raise UsageError(
            f"cannot read {error.filename or file}: {error.strerror}",
            "give a hub name (owner/model), a model's folder, or a config.json",
        ) from None


def model_of_files(written: str, file: str, text: bytes, read: Read) -> Model:
    """`text` is what the config at `file` holds, here or on the lab."""
    try:
        config: Any = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not JSON: {error}", "mend it, or copy it afresh") from None
    if not isinstance(config, dict) or "model_type" not in config:
        raise UsageError(f"{file} has no model_type", "use a Hugging Face model's config.json")
    kind: Literal["config", "folder"] = "config" if written.lower().endswith(".json") else "folder"
    return Model(kind, None, config, read_tokenizer(read))


def _read_lock(file: Path) -> _LockFile:
    try:
        return _LockFile(**json.loads(file.read_bytes()))
    except FileNotFoundError:
        return _LockFile()
    except (OSError, ValueError, TypeError, ValidationError):
        raise UsageError(
            f"{file} is not a lock file that this zerolab reads",
            "restore it, or delete it to lock the models' newest revisions",
        ) from None


def _write_lock(stack: Stack, lock: _LockFile) -> list[str]:
    """Returns a note if it could not."""
    content = {"format_version": lock.format_version, **lock.model_dump(exclude_defaults=True)}
    try:
        draft = stack.lock_file.with_suffix(f".{os.getpid()}.tmp")
        draft.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
        draft.replace(stack.lock_file)
    except OSError as error:
        return [f"{stack.lock_file} could not be written: {error.strerror}"]
    return []

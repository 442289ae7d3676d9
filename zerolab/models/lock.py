"""What a run's `model` refers to. A hub model is read once, into the lock file."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from zerolab.errors import UnreachableError, UsageError, ZerolabError
from zerolab.lab.problems import Problem
from zerolab.lab.schema import Lab
from zerolab.lab.stack import SHARED, Stack
from zerolab.models.counting import NotCountedError, count_shape
from zerolab.models.families import family_shape
from zerolab.models.shapes import Shape

MAX_CONFIG_BYTES = 2**22
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_TIMEOUT_S = 10


@dataclass(frozen=True)
class Model:
    kind: Literal["hub", "folder", "config"]
    revision: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    """Its config.json, or nothing if that could not be read from here."""
    counted: Shape | str | None = None
    """For an architecture outside our families: what transformers counted, or why it did not."""

    @cached_property
    def shape(self) -> Shape | None:
        """None if memory cannot be checked; `why_no_shape` then has the reason."""
        if self.config.get("quantization_config"):
            return None
        return self.counted if isinstance(self.counted, Shape) else family_shape(self.config)

    @property
    def why_no_shape(self) -> str:
        """A clause to follow "memory was not checked:", or nothing if there is a shape."""
        if self.shape:
            return ""
        if not self.config:
            return "the model's config.json could not be read from here"
        if self.config.get("quantization_config"):
            return "the model is quantized, and zerolab knows only 16-bit and 32-bit weights"
        return str(self.counted or f"{self.config.get('model_type')} models were not counted")

    @property
    def hidden_size(self) -> int | None:
        return self._number("hidden_size", "n_embd", "d_model")

    @property
    def max_length(self) -> int | None:
        return self._number("max_position_embeddings", "n_positions")

    def _number(self, *keys: str) -> int | None:
        return next((v for key in keys if isinstance(v := self.config.get(key), int)), None)


class _Locked(BaseModel):
    revision: str
    config: dict[str, Any]


class _LockFile(BaseModel):
    format_version: Literal[1] = 1
    models: dict[str, _Locked] = {}
    shapes: dict[str, Shape] = {}
    """What transformers counted, by a digest of the config. Counting takes seconds."""


def is_shared(written: str) -> bool:
    return PurePosixPath(written).is_relative_to(SHARED)


def resolve_models(lab: Lab, stack: Stack) -> tuple[dict[str, Model], list[Problem], list[str]]:
    """Each run's model, the problems, and notes about models that could not be looked at."""
    lock = _read_lock(stack.lock_file)
    known = len(lock.models) + len(lock.shapes)
    models, problems, notes = {}, [], {}
    for name, run in lab.runs.items():
        models[name] = Model("hub", run.revision)
        if not run.model:
            continue
        try:
            if _is_path(run.model, stack.local_path):
                models[name] = _model_of_run(run.model, run.revision, stack)
            elif run.model not in notes:
                key = f"{run.model}@{run.revision}" if run.revision else run.model
                if key not in lock.models:
                    lock.models[key] = _ask_hub(run.model, run.revision)
                models[name] = Model("hub", lock.models[key].revision, lock.models[key].config)
            models[name] = _with_shape(run.model, models[name], lock.shapes)
        except UnreachableError as error:
            notes[run.model] = (
                f"{run.model} is not locked, so its runs cannot be submitted: {error.message}. "
                "Check its spelling, HF_TOKEN and the connection."
            )
        except ZerolabError as error:
            models[name] = Model("hub", run.revision)
            problems.append(Problem(stack.run_path(name).key("model"), error.message, error.fix))
    if len(lock.models) + len(lock.shapes) > known:
        try:
            draft = stack.lock_file.with_suffix(f".{os.getpid()}.tmp")
            content = lock.model_dump(exclude=None if lock.shapes else {"shapes"})
            draft.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
            draft.replace(stack.lock_file)
        except OSError as error:
            notes[""] = f"{stack.lock_file} could not be written: {error.strerror}"
    return models, problems, list(notes.values())


def resolve_model(written: str, revision: str | None = None, folder: Path | None = None) -> Model:
    """For a command without a stack, so nothing is locked. Relative paths start at `folder`."""

    def local_path(path: str) -> Path:
        return (folder or Path()) / os.path.expanduser(path)

    if _is_path(written, local_path):
        model = _model_on_disk(written, revision, local_path(written))
    else:
        try:
            locked = _ask_hub(written, revision)
        except UnreachableError as error:
            raise UnreachableError(
                f"{written} is no folder here, and {error.message}",
                "check its spelling, HF_TOKEN and the connection, or give its config.json",
            ) from None
        model = Model("hub", locked.revision, locked.config)
    return _with_shape(written, model, {})


def _with_shape(written: str, model: Model, counted: dict[str, Shape]) -> Model:
    """Raises if the config makes no model. What transformers counts is added to `counted`."""
    try:
        if model.shape or not model.config or model.config.get("quantization_config"):
            return model
    except ZerolabError as error:
        raise ZerolabError(f"in the config of {written}, {error.message}", error.fix) from None
    digest = hashlib.sha256(json.dumps(model.config, sort_keys=True).encode()).hexdigest()[:16]
    try:
        if digest not in counted:
            counted[digest] = count_shape(model.config)
    except NotCountedError as error:
        return replace(model, counted=str(error))
    return replace(model, counted=counted[digest])


def _is_path(written: str, local_path: Callable[[str], Path]) -> bool:
    if written.endswith(".json") or not _HUB_NAME.fullmatch(written):
        return True
    return (local_path(written) / "config.json").is_file()


def _model_of_run(written: str, revision: str | None, stack: Stack) -> Model:
    if is_shared(written) and not revision:
        # Only the cluster can see it; `zerolab train` checks it.
        return Model("config" if written.endswith(".json") else "folder")
    return _model_on_disk(written, revision, stack.local_path(written))


def _model_on_disk(written: str, revision: str | None, path: Path) -> Model:
    if "://" in written:
        name = "/".join(written.split("/")[3:5])
        raise UsageError(f"{written} is a web address", f"use the hub name alone: {name}")
    if revision:
        raise UsageError(f"{written} is a path, which has no revisions", "remove `revision`")
    kind: Literal["config", "folder"] = "config" if written.endswith(".json") else "folder"
    file = path if kind == "config" else path / "config.json"
    try:
        with file.open("rb") as stream:
            config = json.loads(stream.read(MAX_CONFIG_BYTES))
    except OSError as error:
        raise UsageError(
            f"cannot read {file}: {error.strerror}",
            "give a hub name (owner/model), a model's folder, or a config.json",
        ) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not JSON: {error}", "mend it, or copy it afresh") from None
    return Model(kind, None, _checked(file, config))


def _checked(file: object, config: object) -> dict[str, Any]:
    if not isinstance(config, dict) or "model_type" not in config:
        raise UsageError(f"{file} has no model_type", "use a Hugging Face model's config.json")
    return config


def model_of_config(file: str, config: object) -> Model:
    """For a config.json that has been read already, here or on the lab."""
    return _with_shape(file, Model("folder", None, _checked(file, config)), {})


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


def _ask_hub(name: str, asked: str | None) -> _Locked:
    import huggingface_hub as hub  # slow to import, and not needed once the model is locked
    from huggingface_hub import errors

    try:
        url = hub.hf_hub_url(name, "config.json", revision=asked)
        revision = hub.get_hf_file_metadata(url, timeout=_HUB_TIMEOUT_S).commit_hash
        file = hub.hf_hub_download(name, "config.json", revision=revision)
        return _Locked(revision=revision or "", config=json.loads(Path(file).read_bytes()))
    except errors.GatedRepoError:
        raise ZerolabError(
            f"{name} is gated on the Hugging Face hub",
            "accept its terms there and set HF_TOKEN; pods get theirs from "
            "`pulumi config set --secret zerolab:hf_token`",
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ZerolabError(
            f"{name} is neither a model on the Hugging Face hub nor a folder here",
            "check the name, or set HF_TOKEN if the model is private",
        ) from None
    except errors.RevisionNotFoundError:
        raise ZerolabError(
            f"{name} has no revision {asked}", "use a branch, a tag or a full commit id"
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise ZerolabError(
            f"{name} has no config.json", "use a model in the format of transformers"
        ) from None
    except Exception as error:  # the hub's client passes on the errors of its HTTP library
        reason = (
            str(error).strip().partition("\n")[0].removesuffix(": None.") or type(error).__name__
        )
        raise UnreachableError(f"the hub did not give it ({reason})") from None

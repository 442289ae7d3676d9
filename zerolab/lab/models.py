"""What a run's `model` refers to. A hub model is read once, into the lock file."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from zerolab.errors import UnreachableError, UsageError, ZerolabError
from zerolab.lab.problems import Problem
from zerolab.lab.schema import Lab, Run
from zerolab.lab.stack import SHARED, Stack

MAX_CONFIG_BYTES = 2**22
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_TIMEOUT_S = 10


@dataclass(frozen=True)
class Model:
    kind: Literal["hub", "folder", "config"]
    revision: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    """Its config.json, or nothing if that could not be read from here."""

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


def is_shared(written: str) -> bool:
    return PurePosixPath(written).is_relative_to(SHARED)


def resolve_models(lab: Lab, stack: Stack) -> tuple[dict[str, Model], list[Problem], list[str]]:
    """Each run's model, the problems, and notes about models that could not be looked at."""
    lock = _read_lock(stack.lock_file)
    known = len(lock.models)
    models, problems, notes = {}, [], {}
    for name, run in lab.runs.items():
        models[name] = Model("hub", run.revision)
        try:
            if _is_path(run.model, stack):
                models[name] = _model_on_disk(run, stack)
            elif run.model not in notes:
                key = f"{run.model}@{run.revision}" if run.revision else run.model
                if key not in lock.models:
                    lock.models[key] = _ask_hub(run)
                models[name] = Model("hub", lock.models[key].revision, lock.models[key].config)
        except UnreachableError as error:
            notes[run.model] = (
                f"{run.model} is not locked, so its runs cannot be submitted: {error.message}. "
                "Check its spelling, HF_TOKEN and the connection."
            )
        except ZerolabError as error:
            problems.append(Problem(f"runs.{name}.model", error.message, error.fix))
    if len(lock.models) > known:
        try:
            draft = stack.lock_file.with_suffix(f".{os.getpid()}.tmp")
            draft.write_text(json.dumps(lock.model_dump(), indent=2, sort_keys=True) + "\n")
            draft.replace(stack.lock_file)
        except OSError as error:
            notes[""] = f"{stack.lock_file} could not be written: {error.strerror}"
    return models, problems, list(notes.values())


def _is_path(written: str, stack: Stack) -> bool:
    if written.endswith(".json") or not _HUB_NAME.fullmatch(written):
        return True
    return (stack.local_path(written) / "config.json").is_file()


def _model_on_disk(run: Run, stack: Stack) -> Model:
    if "://" in run.model:
        name = "/".join(run.model.split("/")[3:5])
        raise ZerolabError(f"{run.model} is a web address", f"use the hub name alone: {name}")
    if run.revision:
        raise ZerolabError(f"{run.model} is a path, which has no revisions", "remove `revision`")
    kind: Literal["config", "folder"] = "config" if run.model.endswith(".json") else "folder"
    path = stack.local_path(run.model)
    file = path if kind == "config" else path / "config.json"
    if is_shared(run.model):
        return Model(kind)  # only the cluster can see it; `zerolab train` checks it
    try:
        with file.open("rb") as stream:
            config = json.loads(stream.read(MAX_CONFIG_BYTES))
    except OSError as error:
        raise ZerolabError(
            f"cannot read {file}: {error.strerror}",
            "give a hub name (owner/model), a model's folder, or a config.json",
        ) from None
    except ValueError as error:
        raise ZerolabError(f"{file} is not JSON: {error}", "mend it, or copy it afresh") from None
    if not isinstance(config, dict) or "model_type" not in config:
        raise ZerolabError(f"{file} has no model_type", "use a Hugging Face model's config.json")
    return Model(kind, None, config)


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


def _ask_hub(run: Run) -> _Locked:
    import huggingface_hub as hub  # slow to import, and not needed once the model is locked
    from huggingface_hub import errors

    try:
        url = hub.hf_hub_url(run.model, "config.json", revision=run.revision)
        revision = hub.get_hf_file_metadata(url, timeout=_HUB_TIMEOUT_S).commit_hash
        file = hub.hf_hub_download(run.model, "config.json", revision=revision)
        return _Locked(revision=revision or "", config=json.loads(Path(file).read_bytes()))
    except errors.GatedRepoError:
        raise ZerolabError(
            f"{run.model} is gated on the Hugging Face hub",
            "accept its terms there and set HF_TOKEN; pods get theirs from "
            "`pulumi config set --secret zerolab:hf_token`",
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ZerolabError(
            f"{run.model} is neither a model on the Hugging Face hub nor a folder here",
            "check the name, or set HF_TOKEN if the model is private",
        ) from None
    except errors.RevisionNotFoundError:
        raise ZerolabError(
            f"{run.model} has no revision {run.revision}", "use a branch, a tag or a full commit id"
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise ZerolabError(
            f"{run.model} has no config.json", "use a model in the format of transformers"
        ) from None
    except Exception as error:  # the hub's client passes on the errors of its HTTP library
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UnreachableError(f"the hub did not give it ({reason})") from None

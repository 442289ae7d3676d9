"""Uploads a model to the Hugging Face hub, with this computer's token."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from zerolab.errors import UnreachableError, UsageError, ZerolabError

_CARD = "README.md"
# Left from an earlier upload, these would be loaded in place of the new ones.
_REPLACED = ("*.safetensors", "*.safetensors.index.json", "adapter_config.json", "config.json")


def check_repository(name: str, public: bool) -> None:
    """Before any work is done."""
    if name.count("/") != 1:
        raise UsageError(f"--push: {name} is not a repository's name", "write it like OWNER/NAME")
    if not hub.get_token():
        raise UsageError("--push needs a token that may write", "set HF_TOKEN, or `hf auth login`")
    with _explained(name), contextlib.suppress(errors.RepositoryNotFoundError):
        _require_visibility(name, public)


def _require_visibility(name: str, public: bool) -> None:
    """The hub leaves a repository that exists as it is, whatever is asked for."""
    if (is_private := bool(hub.model_info(name).private)) and public:
        raise ZerolabError(
            f"{name} exists, and is private", "leave out --public, or change it there"
        )
    if not (is_private or public):
        raise ZerolabError(f"{name} exists, and is public", "add --public, or use another name")


def push(folder: Path, card: str, name: str, public: bool) -> str:
    """In one commit. Returns the repository's address."""
    files = {
        file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()
    }
    contents: dict[str, Path | bytes] = {**files, _CARD: card.encode()}
    with _explained(name):
        url = hub.create_repo(name, private=not public, exist_ok=True)
        _require_visibility(name, public)
        old = (file for file in hub.list_repo_files(name) if file not in contents)
        operations: list[hub.CommitOperation] = [
            *(hub.CommitOperationAdd(path, content) for path, content in contents.items()),
            *(hub.CommitOperationDelete(f) for f in old if any(map(Path(f).match, _REPLACED))),
        ]
        hub.create_commit(name, operations, commit_message="Upload from zerolab")
    return str(url)


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ZerolabError:
        raise
    except errors.HFValidationError as error:
        raise UsageError(f"--push: {error}") from None
    except Exception as error:  # the hub's client passes on the errors of its HTTP library
        reason = str(error).strip().partition("\n")[0]
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            fix = "use a token that may write to that owner's models"
            raise ZerolabError(f"the hub refused to write {name} ({reason})", fix) from None
        raise UnreachableError(f"{name} could not be uploaded: {reason}") from None

"""Downloads a model from the Hugging Face hub: its tokenizer and one copy of its weights."""

import tempfile
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from zerolab.training.contract.records import ModelSource, Submission
from zerolab.training.errors import RunError

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def needed_files(names: Iterable[str]) -> list[str]:
    """What training needs among the files of a model."""
    names = sorted(name for name in names if "/" not in name)
    formats = ([name for name in names if fnmatch(name, pattern)] for pattern in _WEIGHTS)
    small = [name for name in names if any(fnmatch(name, pattern) for pattern in SMALL_FILES)]
    return small + next(filter(None, formats), [])


def download(model: ModelSource, folder: Path | None = None) -> Path:
    """Into `folder`, or else into Hugging Face's own cache, which also answers offline."""
    import huggingface_hub as hub

    def fetch(patterns: Iterable[str]) -> Path:
        return Path(
            hub.snapshot_download(
                model.name,
                revision=model.revision,
                local_dir=folder,
                allow_patterns=list(patterns),
                ignore_patterns="*/*",
            )
        )

    try:
        for weights in _WEIGHTS:
            if any((found := fetch([*SMALL_FILES, weights])).glob(weights)):
                return found
    except Exception as error:  # the hub's client passes on the errors of its HTTP library
        raise RunError(f"could not download {model.name}: {error}") from None
    raise RunError(f"{model.name} has no weights named {' or '.join(_WEIGHTS)}")


def download_small_files(name: str, revision: str | None = None) -> Path:
    """A model's config and tokenizer, into Hugging Face's own cache."""
    import huggingface_hub as hub

    patterns = list(SMALL_FILES)
    try:
        return Path(
            hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
            )
        )
    except Exception as error:  # the hub's client passes on the errors of its HTTP library
        raise RunError(f"could not download the tokenizer of {name}: {error}") from None


def download_once(model: ModelSource, folder: Path) -> None:
    """Fills the lab's model cache. `folder` appears only when it is whole."""
    if folder.exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as draft:
        fetched = download(model, Path(draft, "model"))
        if not folder.exists():  # another job may have been quicker
            fetched.rename(folder)


def model_folder(model: ModelSource, submission: Submission) -> Path:
    """Where a job reads its model, which is downloaded first if it must be."""
    if (path := submission.model_path) is None:
        return download(model)
    if model.kind == "hub":
        download_once(model, Path(path))
    return Path(path)

"""Downloads a model from the Hugging Face hub: its tokenizer and one copy of its weights."""

import os
import tempfile
import urllib.error
import urllib.request
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from zerolab.training.contract.records import ModelSource, Submission
from zerolab.training.errors import RunError

CACHE_VARIABLE = "ZEROLAB_MODEL_CACHE"
"""For a member's job: the address at which the lab fills the cache that all share."""
_SHARED_CACHE = "/shared/models"
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


def needed_files(names: Iterable[str]) -> list[str]:
    """What training needs among the files of a model."""
    names = sorted(name for name in names if "/" not in name)
    formats = ([name for name in names if fnmatch(name, pattern)] for pattern in WEIGHTS)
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
        for weights in WEIGHTS:
            if any((found := fetch([*SMALL_FILES, weights])).glob(weights)):
                return found
    except Exception as error:  # the hub's client passes on the errors of its HTTP library
        raise RunError(f"could not download {model.name}: {error}") from None
    raise RunError(f"{model.name} has no weights named {' or '.join(WEIGHTS)}")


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
    if (url := os.environ.get(CACHE_VARIABLE)) and folder.is_relative_to(_SHARED_CACHE):
        _ask_the_lab(url, model)
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as draft:
        fetched = download(model, Path(draft, "model"))
        if not folder.exists():  # another job may have been quicker
            fetched.rename(folder)


def _ask_the_lab(url: str, model: ModelSource) -> None:
    print(f"the lab downloads {model.name} into its model cache", flush=True)
    try:
        urllib.request.urlopen(f"{url}/{model.name}/{model.revision}", b"").close()
    except urllib.error.HTTPError as error:
        raise RunError(f"could not download {model.name}: {error.read().decode()}") from None
    except OSError as error:
        message = f"the lab's model cache does not answer ({error}); see `zerolab verify`"
        raise RunError(message) from None


def model_folder(model: ModelSource, submission: Submission) -> Path:
    """Where a job reads its model, which is downloaded first if it must be."""
    if (path := submission.model_path) is None:
        return download(model)
    if model.kind == "hub":
        download_once(model, Path(path))
    return Path(path)

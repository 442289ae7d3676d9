"""The folder outside any project where downloaded and built programs are kept."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import httpx
from filelock import FileLock

from zerolab.errors import UnreachableError, ZerolabError


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zerolab"
    return Path(os.environ.get("ZEROLAB_CACHE") or default).absolute()


def fingerprint(*parts: object) -> str:
    """A short name for what is built from these parts."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def is_cached(name: str) -> bool:
    return (cache_dir() / f"{name}.done").exists() and (cache_dir() / name).is_dir()


def cached(name: str, build: Callable[[Path], object]) -> Path:
    """The cache's folder `name`, which `build` fills once. An interrupted build starts afresh.

    It is built in place, since conda prefixes and Python environments record their own path.
    """
    folder = cache_dir() / name
    if is_cached(name):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not is_cached(name):
            done = Path(f"{folder}.done")
            done.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            done.touch()
    return folder


def download(url: str, target: Path) -> None:
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=20) as response:
            response.raise_for_status()
            with target.open("wb") as stream:
                stream.writelines(response.iter_bytes())
    except httpx.HTTPError as error:
        raise UnreachableError(f"could not download {url}: {error}") from None


def check_sha256(file: Path, expected: str) -> None:
    with file.open("rb") as stream:
        actual = hashlib.file_digest(stream, "sha256").hexdigest()
    if actual != expected:
        raise ZerolabError(
            f"{file} has SHA-256 {actual}, where {expected} was expected",
            "the file is damaged or is not the pinned one; fetch it again",
        )

"""Runs `tracing` in a Python that has the pinned libraries: this one, or one in the cache."""

import importlib.metadata
import json
import logging
import re
import subprocess
import sys
import venv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

import zerolab
from zerolab import training
from zerolab.cache import cache_dir, cached, fingerprint, is_cached
from zerolab.errors import UnreachableError
from zerolab.models.shapes import Profiled

log = logging.getLogger(__name__)

_LIBRARIES = ("torch", "transformers", "peft")
_TIMEOUT_S = 600
# Last on the path, so that nothing beside zerolab replaces a pinned package.
_START = (
    "import sys, runpy; sys.path.append(sys.argv[1]); runpy.run_module('zerolab.models.tracing')"
)


def trace(name: str, config: Mapping[str, Any], may_set_up: bool) -> Profiled:
    """Raises UnreachableError if there was no answer, which a later try may get."""
    python = _python(may_set_up)
    log.info("Profiling %s, which takes some seconds.", name)
    command: list[str | Path] = [python, "-I", "-c", _START, Path(zerolab.__file__).parents[1]]
    try:
        done = subprocess.run(
            command,
            input=json.dumps(config),
            capture_output=True,
            encoding="utf-8",
            check=False,
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        message = f"its profile took more than {_TIMEOUT_S // 60} minutes"
        raise UnreachableError(message, "check the sizes in its config.json") from None
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
        raise UnreachableError(f"its profile could not be taken ({last})", "try again")
    return TypeAdapter(Profiled).validate_json(done.stdout)


def _pins() -> dict[str, str]:
    """Of all that pods have."""
    lock = Path(training.__file__).with_name("environment.lock").read_text("utf-8")
    return dict(re.findall(r"^([\w.-]+)==(\S+)", lock, re.MULTILINE))


def _is_installed(name: str, version: str) -> bool:
    found = importlib.metadata.distributions(name=name)
    return any(each.version.partition("+")[0] == version for each in found)


def _python(may_set_up: bool) -> Path:
    pins = _pins()
    if all(_is_installed(name, pins[name]) for name in _LIBRARIES):
        return Path(sys.executable)
    name = f"tracer-{fingerprint([pins[name] for name in _LIBRARIES], sys.version_info[:2])}"
    if not (may_set_up or is_cached(name)):
        raise UnreachableError(
            "it has no profile in the lock yet", "run `zerolab plan`, which adds one"
        )
    return cached(name, lambda folder: _install(folder, pins)) / "bin/python"


def _install(folder: Path, pins: dict[str, str]) -> None:
    log.info("Setting up torch and transformers in %s, once: about 3 GB to fetch.", cache_dir())
    venv.create(folder, symlinks=True)
    packages = [f"{name}=={pins[name]}" for name in (*_LIBRARIES, "pydantic", "wrapt")]
    pip = [sys.executable, "-m", "pip", "--python", str(folder / "bin/python"), "install"]
    options = ["--no-cache-dir", "--no-compile", "--disable-pip-version-check"]
    # To standard error, where its progress shows and --json is not disturbed.
    if subprocess.run([*pip, *options, *packages], stdout=2, check=False).returncode:
        raise UnreachableError(
            "torch could not be installed to profile it, for the reason above",
            "mend that and plan again",
        )

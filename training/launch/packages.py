"""Packages for one job, installed once into its submission's folder, over the pods' environment."""

import os
import site
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from zerolab.training.errors import RunError

_DONE = "complete"


def install(
    requirements: tuple[str, ...], folder: Path, workdir: Path, fix: str
) -> dict[str, list[str]]:
    """Returns what to put at the front of PATH and PYTHONPATH. `fix` is for a failure."""
    places = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
    if not (folder / _DONE).exists():
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        # So that pip fetches only what is missing, and not another torch.
        Path(places["purelib"], "beneath.pth").write_text("\n".join(site.getsitepackages()))
        # Ray refuses a process whose version is not the cluster's.
        (kept := folder / "constraints.txt").write_text(f"ray=={metadata.version('ray')}\n")
        command = [str(folder / "bin/python"), "-m", "pip", "install", "--constraint", str(kept)]
        command += ["--no-input", "--no-cache-dir", "--disable-pip-version-check"]
        for entry in requirements:
            command += ["--requirement", entry] if entry.endswith(".txt") else [entry]
        done = subprocess.run(
            command, cwd=workdir, text=True, stdout=sys.stdout, stderr=subprocess.PIPE, check=False
        )
        print(done.stderr, end="", flush=True)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if line.startswith("ERROR")]
            raise RunError(
                f"pip could not install {', '.join(requirements)}: {''.join(errors[:1])}; {fix}"
            )
        (folder / _DONE).touch()
    return {"PATH": [places["scripts"]], "PYTHONPATH": [places["purelib"]]}


def in_front(folders: dict[str, list[str]]) -> dict[str, str]:
    return {
        name: os.pathsep.join(filter(None, [*first, os.environ.get(name)]))
        for name, first in folders.items()
    }

"""A Python of the member's own, in their lasting home, on top of the training environment."""

import os
import shlex
import site
import sys
import sysconfig
import venv
from pathlib import Path

SCRATCH = Path("/tmp/zerolab")
"""For what goes with the pod."""
_COMMANDS = SCRATCH / "bin"


def _folder() -> Path:
    return Path.home() / f".zerolab/python{sysconfig.get_python_version()}"


def python() -> Path:
    return _folder() / "bin/python"


def variables() -> dict[str, str]:
    """For all that the member runs."""
    path = [python().parent, _COMMANDS, Path.home() / ".local/bin", os.environ["PATH"]]
    return {
        **os.environ,
        "PATH": os.pathsep.join(map(str, path)),
        "VIRTUAL_ENV": str(_folder()),
        "SHELL": "/bin/bash",
        "LANG": "C.UTF-8",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }


def prepare() -> None:
    """At each start, since an upgrade of the lab moves the environment and may move Python."""
    folder = _folder()
    for link in folder.glob("bin/python*"):
        if not link.exists():
            link.unlink(missing_ok=True)
    venv.create(folder, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": folder})
    beneath = (f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    Path(packages, "beneath.pth").write_text("".join(beneath))
    # So that `pip` installs into the home, and `torchrun` sees what it has installed.
    _COMMANDS.mkdir(parents=True, exist_ok=True)
    for program in filter(Path.is_file, Path(sys.executable).parent.iterdir()):
        with program.open("rb") as stream:
            start = stream.read(300)
        if start.startswith(b"#!") and b"python" in start:
            command = shlex.join(map(str, [python(), program]))
            (_COMMANDS / program.name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (_COMMANDS / program.name).chmod(0o755)

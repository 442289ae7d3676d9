"""Runs a set-up command quietly, and shows the end of its output if it fails."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from zerolab.errors import ZerolabError


def run(*command: str | Path, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """Returns standard output. `env` adds to this process's environment."""
    result = subprocess.run(
        command,
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode:
        tail = "\n".join((result.stdout + result.stderr).splitlines()[-25:])
        raise ZerolabError(
            f"`{' '.join(map(str, command))}` failed:\n{tail}",
            "run the same zerolab command again once that is mended; finished steps are kept",
        )
    return result.stdout

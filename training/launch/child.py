"""Runs Python as a child process, whose errors go to the log."""

import collections
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

_ERROR = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*)")


def run_python(arguments: list[str], workdir: Path, variables: dict[str, str]) -> str:
    """Returns how it failed, with the last exception that it printed."""
    errors: collections.deque[str] = collections.deque([""], maxlen=1)
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=workdir,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        assert process.stderr
        for line in process.stderr:
            print(line, end="", file=sys.stderr, flush=True)
            if (found := _ERROR.match(line)) and "ChildFailedError" not in line:
                errors.append(f": {found[1][:300]}")
    if process.returncode == -signal.SIGKILL:
        return "was killed (exit -9), most often for memory"
    return f"ended with status {process.returncode}{errors[0]}" if process.returncode else ""

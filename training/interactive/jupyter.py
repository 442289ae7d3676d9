"""JupyterLab on the pod's loopback, with a kernel on the member's own Python."""

import json
import secrets
import subprocess
import sys
import time
import urllib.request
from datetime import datetime
from pathlib import Path
from typing import Any

from zerolab.training.contract.session import JUPYTER_PORT
from zerolab.training.interactive import home

_ROOT = Path("/shared")
_OPTIONS = (
    *("--ip=127.0.0.1", f"--port={JUPYTER_PORT}", "--port-retries=0", "--no-browser"),
    *(f"--ServerApp.root_dir={_ROOT}", "--log-level=WARN"),
    # A login shell would set PATH anew.
    '--ServerApp.terminado_settings={"shell_command": ["bash"]}',
    # Each of these would ask the internet.
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
)


class Jupyter:
    """It runs on the lab's Python, which nothing that the member installs can break."""

    def __init__(self) -> None:
        self.token = secrets.token_hex(24)
        (kernel := home.SCRATCH / "jupyter/kernels/python3").mkdir(parents=True, exist_ok=True)
        command = [str(home.python()), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        described = {"argv": command, "display_name": "Python 3 (zerolab)", "language": "python"}
        (kernel / "kernel.json").write_text(json.dumps(described))
        own = {
            "JUPYTER_TOKEN": self.token,
            "JUPYTER_PATH": str(kernel.parents[1]),
            "JUPYTER_RUNTIME_DIR": str(home.SCRATCH / "jupyter/runtime"),
        }
        first = f"--FileContentsManager.preferred_dir={Path.home()}"
        self.process = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *_OPTIONS, first],
            env=home.variables() | own,
            stdin=subprocess.DEVNULL,
        )

    def last_use(self) -> float | None:
        """When a cell last ran, or an open notebook was saved. None while it does not answer."""
        request = urllib.request.Request(
            f"http://127.0.0.1:{JUPYTER_PORT}/api/sessions",
            headers={"Authorization": f"token {self.token}"},
        )
        try:
            with urllib.request.urlopen(request, timeout=10) as response:
                return max(map(_last_use, json.load(response)), default=0)
        except OSError:
            return None


def _last_use(session: dict[str, Any]) -> float:
    kernel, file = session["kernel"], _ROOT / session["path"]
    if kernel["execution_state"] == "busy":
        return time.time()
    saved = file.stat().st_mtime if file.exists() else 0
    return max(saved, datetime.fromisoformat(kernel["last_activity"]).timestamp())

"""Runs a command as the member would, or joins the terminal that outlives their connection.

python -m zerolab.training.interactive.enter [COMMAND]
"""

import os
import shutil
import signal
import subprocess
import sys

from zerolab.training.interactive import home

_STATUS = home.SCRATCH / "exit-status"
# Nothing of tmux shows, and its keys are left to one that the member starts inside.
_SETTINGS = """
set -g status off
set -g prefix None
set -s escape-time 10
set -g default-terminal screen-256color
set -g terminal-overrides '*:smcup@:rmcup@:indn@'
"""


def _terminal(variables: dict[str, str]) -> int:
    (settings := home.SCRATCH / "tmux.conf").write_text(_SETTINGS)
    tmux = ["tmux", "-u", "-L", "zerolab", "-f", str(settings), "new-session", "-A", "-s", "shell"]
    inner = f"env -u TMUX -u TMUX_PANE bash; echo $? >{_STATUS}"
    _STATUS.unlink(missing_ok=True)
    signal.signal(signal.SIGINT, lambda *_: None)
    status = subprocess.run([*tmux, inner], env=variables, check=False).returncode
    return int(_STATUS.read_text()) if _STATUS.exists() else status


def main(command: list[str]) -> int:
    # The pod may have no description of the member's own terminal.
    variables = {**home.variables(), "TERM": "xterm-256color"}
    if command or not shutil.which("tmux"):  # as in an `image` of the lab's own
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvpe("bash", ["bash", *(["-c", *command] if command else [])], variables)
    return _terminal(variables)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

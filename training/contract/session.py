"""What a shell's or a notebook's pod tells the command that enters it."""

from zerolab.training.contract.records import Record

# On the pod's loopback, which only someone who may enter the pod can reach.
SSH_PORT = 2222
JUPYTER_PORT = 8888


class Session(Record):
    """The content of its READY_FILE."""

    token: str | None = None
    """JupyterLab's."""
    stays: bool = False
    """Whether it outlives an `exit` at its prompt."""
    warning: str = ""
    """That it is about to end."""

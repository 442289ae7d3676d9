"""zerolab dashboard"""

import contextlib
import signal
from typing import Annotated

import typer

from zerolab.cli.output import (
    JsonOption,
    TargetArgument,
    WhichArgument,
    out,
    print_json,
)


def dashboard(
    stack: TargetArgument = None,
    which: WhichArgument = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="On loopback. 0 takes a free one.")
    ] = 8265,
    as_json: JsonOption = False,
) -> None:
    """Open a running submission's Ray dashboard on this computer, until Ctrl-C."""
    from zerolab.jobs.backends.cluster.dashboard import open_dashboard
    from zerolab.jobs.target import find_target

    target = find_target(stack, which)
    with target.open() as backend:
        ref = backend.newest(target.which)
    opened = open_dashboard(target.kube, ref, port)
    with opened.listener, contextlib.suppress(KeyboardInterrupt):
        if as_json:
            print_json({"submission": ref.id, "url": opened.url, "token": opened.token})
        else:
            out.print(f"{opened.url}\nIt asks for this token: {opened.token}\nCtrl-C closes it.")
        signal.pause()

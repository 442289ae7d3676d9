"""zerolab notebook"""

import contextlib
import signal
from typing import Annotated

import typer

from zerolab.cli.entering import (
    CTRL_C,
    GpusOption,
    IdleOption,
    NewOption,
    TimeOption,
    find_or_submit,
    seconds_of,
    terms,
    wait_for_pod,
)
from zerolab.cli.output import JsonOption, LabArgument, err, out, print_json
from zerolab.training.contract.session import JUPYTER_PORT


def notebook(
    stack: LabArgument,
    gpus: GpusOption = None,
    time: TimeOption = None,
    idle: IdleOption = None,
    new: NewOption = False,
    port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, help=f"On loopback. Default: {JUPYTER_PORT}, if it is free."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Open JupyterLab in a pod, or return to the one that is open. Ctrl-C leaves it running."""
    from zerolab.jobs import servers, shells
    from zerolab.jobs.backends.cluster.submit import follow
    from zerolab.jobs.target import Target

    target, times = Target(stack, None), (seconds_of("--time", time), seconds_of("--idle", idle))
    for ending in signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, signal.default_int_handler)
    with servers.listen_on_loopback(port, JUPYTER_PORT) as listener:
        ref, job, _ = find_or_submit(target, shells.Asked(gpus, *times, True, stays=True), new)
        code = CTRL_C
        with contextlib.suppress(KeyboardInterrupt):
            wait_for_pod(target, ref)
            with target.open() as backend:
                token = shells.session_of(backend, ref).token
            servers.forward(target.kube, ref, listener, JUPYTER_PORT)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/lab?token={token}"
            code, shown = 0, ""
            if as_json:
                print_json({"ok": True, "submission": ref.id, "url": url, "token": token})
            else:
                out.print(url)
            err.print(f"It is open {terms(job)}. Ctrl-C leaves it running.")
            for state in follow(target.kube, ref):
                if not state.ended and state.message not in ("", shown):
                    err.print(f"Note: {state.message}.")
                shown = state.message
            err.print(f"The notebook has ended. {state.message.partition(';')[0]}")
            raise typer.Exit(int(state.status == "failed"))
    err.print(f"`zerolab notebook` returns to it, and `zerolab stop {ref.id}` ends it.")
    raise typer.Exit(code)

"""zerolab shell"""

import contextlib
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from zerolab.cli.output import LabArgument, err, guarding_the_terminal, transfer_progress
from zerolab.errors import UnreachableError, ZerolabError
from zerolab.lab.stack import Stack
from zerolab.lab.units import format_duration

_CTRL_C = 130


def shell(
    stack: LabArgument,
    gpus: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="On one node. Default: one.")
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="T", help="After which it ends, like 2h. Default: 1h.")
    ] = None,
    command: Annotated[
        str | None, typer.Option("--command", "-c", help="For bash to run, in place of a prompt.")
    ] = None,
) -> None:
    """Open bash in a pod, once it has come through the queue. Leaving frees the pod."""
    from zerolab.jobs.backends.cluster import states
    from zerolab.jobs.backends.cluster.connect import open_files, reach, whoami
    from zerolab.jobs.backends.cluster.pod_states import only_pod
    from zerolab.jobs.backends.cluster.shell import enter, plan_shell
    from zerolab.jobs.backends.cluster.submit import follow, read_limits, submit_run

    if command is None and not sys.stdin.isatty():
        command = sys.stdin.read()
    limits, place = read_limits(kube := reach(stack)), Stack(stack, Path("shell"), Path())
    contract = plan_shell(limits, whoami(kube), gpus, time)
    limit = format_duration(contract.run.time_limit_s or 0)
    for ending in signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, signal.default_int_handler)
    with transfer_progress() as progress:
        ref = submit_run(kube, place, contract, limits, progress)
    code, shown = _CTRL_C, ""
    try:
        for state in follow(kube, ref):
            if state.ended:
                raise ZerolabError(f"the shell {state.status} before it opened. {state.message}")
            if pod := only_pod(kube, ref):
                break
            if state.message not in ("", shown):
                err.print(shown := state.message)
        assert pod
        err.print(f"In {pod}, for at most {limit}. Only /shared, which has your home, outlives it.")
        with contextlib.suppress(UnreachableError):  # as when its time is up
            code = UnreachableError.exit_code
            with contextlib.nullcontext() if command is None else guarding_the_terminal():
                code = enter(kube, ref.namespace, pod, command)
    except KeyboardInterrupt:
        code = _CTRL_C
    finally:
        with open_files(kube) as files:
            if (last := states.look(kube, files, ref)).ended:
                err.print(f"The shell has ended. {last.message.partition(';')[0]}")
            else:
                states.stop(kube, files, ref)
    raise typer.Exit(code)

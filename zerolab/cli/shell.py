"""zerolab shell"""

import contextlib
import signal
import sys
from typing import TYPE_CHECKING, Annotated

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
from zerolab.cli.output import LabArgument, err, guarding_the_terminal, out
from zerolab.errors import UnreachableError, UsageError, ZerolabError
from zerolab.training.contract.results import Result

if TYPE_CHECKING:
    from zerolab.jobs.submissions import Ref
    from zerolab.jobs.target import Target


def shell(
    stack: LabArgument,
    gpus: GpusOption = None,
    time: TimeOption = None,
    idle: IdleOption = None,
    command: Annotated[
        str | None, typer.Option("--command", "-c", help="For bash to run, in a pod of its own.")
    ] = None,
    new: NewOption = False,
    ssh: Annotated[
        bool, typer.Option("--ssh", help="Leave it open, and print an entry for ~/.ssh/config.")
    ] = False,
    stdio: Annotated[bool, typer.Option("--stdio", hidden=True)] = False,
) -> None:
    """Open bash in a pod, once it has come through the queue, or enter the one that is open."""
    from zerolab.jobs import shells
    from zerolab.jobs.backends.cluster.terminal import enter
    from zerolab.jobs.target import Target

    target = Target(stack, None)
    if stdio:
        return _carry_ssh(target)
    if command is None and not (ssh or sys.stdin.isatty()):
        command = sys.stdin.read()
    if command is not None and (ssh or idle):
        raise UsageError(
            "--ssh and --idle are for a prompt, and not for a command from -c or standard input",
            "leave them out, or run it on a terminal",
        )
    host, entry = shells.ssh_entry(stack) if ssh else ("", "")
    times = seconds_of("--time", time), seconds_of("--idle", idle)
    asked = shells.Asked(gpus, *times, stays=ssh, for_a_command=command is not None)
    for ending in signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, signal.default_int_handler)
    ref, job, is_new = find_or_submit(target, asked, new or command is not None)
    code, is_done, status = CTRL_C, is_new, None
    try:
        pod = wait_for_pod(target, ref)
        err.print(f"In {pod}, {terms(job)}. Only /shared, which has your home, outlives it.")
        is_done = command is not None
        if ssh:
            out.print(entry)
            err.print(f"With that in ~/.ssh/config, it is `ssh {host}`.")
            return None
        with contextlib.suppress(UnreachableError, EOFError):  # as when its time is up
            code = UnreachableError.exit_code
            with contextlib.nullcontext() if command is None else guarding_the_terminal():
                code, is_done = enter(target.kube, ref.namespace, pod, command), True
            status = None if command is None else code
    except KeyboardInterrupt:
        code = CTRL_C
    finally:
        if is_done or not ssh:
            _leave(target, ref, is_done, status)
    raise typer.Exit(code)


def _leave(target: "Target", ref: "Ref", is_done: bool, status: int | None) -> None:
    """`status` is that of a command which has run to its end."""
    from zerolab.jobs.backends.cluster import states
    from zerolab.jobs.shells import session_of

    with target.open() as backend:
        if (last := backend.look(ref)).ended:
            err.print(f"The shell has ended. {last.message.partition(';')[0]}")
        elif status is not None:
            failed = Result(status="failed", error=f"its command ended with status {status}")
            states.end(
                target.kube, backend.files, ref, failed if status else Result(status="succeeded")
            )
        elif is_done and not session_of(backend, ref).stays:
            backend.stop(ref)
        else:
            err.print(
                f"It is still open. `zerolab shell` enters it, and `zerolab stop {ref.id}` ends it."
            )


def _carry_ssh(target: "Target") -> None:
    """It starts none, or an editor that reconnects by itself would take a GPU."""
    from zerolab.jobs.backends.cluster.pod_states import only_pod
    from zerolab.jobs.backends.cluster.terminal import carry_ssh
    from zerolab.jobs.shells import open_ones

    with target.open() as backend:
        refs = [ref for ref, _ in sorted(open_ones(backend), key=lambda each: each[1].notebook)]
    for ref in refs:
        if pod := only_pod(target.kube, ref):
            return carry_ssh(target.kube, ref.namespace, pod)
    raise ZerolabError("you have no shell open", "start one with `zerolab shell --ssh`")

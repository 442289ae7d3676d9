"""zerolab stop"""

from typing import Annotated

import typer

from zerolab.cli.following import ways_on
from zerolab.cli.output import (
    HereOption,
    JsonOption,
    RunsFolderOption,
    SubmissionArgument,
    TargetArgument,
    err,
    out,
    print_json,
)
from zerolab.errors import UsageError


def stop(
    stack: TargetArgument = None,
    which: SubmissionArgument = None,
    now: Annotated[bool, typer.Option("--now", help="Do not wait for a checkpoint.")] = False,
    here: HereOption = False,
    output: RunsFolderOption = None,
    as_json: JsonOption = False,
) -> None:
    """Stop a submission, a sweep or a run's server. A run saves a checkpoint first."""
    from zerolab.jobs import servers
    from zerolab.jobs.target import find_target

    def say_waiting() -> None:
        err.print("Waiting for it to save a checkpoint. --now stops it without one.")

    target = find_target(stack, which, here, output)
    with target.open() as backend:
        try:
            refs = backend.newest_of_each(target.run)
        except UsageError:  # a folder or a hub model is no run
            if not (server := servers.running(backend, target.run)):
                raise
            refs = [server]
        # The last first, or each would start as the one before it ends.
        active = [ref for ref in reversed(refs) if not backend.look(ref).ended]
        # A run that has ended may still be served.
        active = active or [servers.running(backend, target.run) or refs[-1]]
        states = [backend.stop(r) if now else backend.save_and_stop(r, say_waiting) for r in active]
    if as_json:
        each = {"runs": [state.as_json() for state in reversed(states)]} if refs[1:] else {}
        print_json(states[-1].as_json() | each)
        return
    for state in reversed(states):
        what = f"{state.ref.run} {state.ref.id}"
        if state.status != "stopped":
            out.print(f"{what} {state.status} before it could be stopped, and is not running.")
            continue
        out.print(f"Stopped {what}. Its files stay in {state.ref.folder}.")
        for line in *state.restart_lines, *ways_on(state, target):
            out.print(line)

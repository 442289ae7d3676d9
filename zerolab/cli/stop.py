"""zerolab stop"""

from typing import Annotated

import typer

from zerolab.cli.output import (
    HereOption,
    JsonOption,
    RunsFolderOption,
    TargetArgument,
    out,
    print_json,
)


def stop(
    stack: TargetArgument = None,
    which: Annotated[
        str | None, typer.Argument(metavar="RUN", help="A run's name or a submission's id.")
    ] = None,
    here: HereOption = False,
    output: RunsFolderOption = None,
    as_json: JsonOption = False,
) -> None:
    """Stop a submission, or a run's server, and free its pods. Its log and checkpoints stay."""
    from zerolab.jobs import servers
    from zerolab.jobs.target import find_target

    target = find_target(stack, which, here, output)
    with target.open() as backend:
        ref = backend.newest(target.run)
        # A run that has ended may still be served.
        if backend.look(ref).ended:
            ref = servers.running(backend, target.run) or ref
        state = backend.stop(ref)
    if as_json:
        print_json(state.as_json())
    else:
        out.print(f"Stopped {state.ref.run} {state.ref.id}. Its files stay in {state.ref.folder}.")

"""zerolab logs"""

import sys
import time
from typing import Annotated

import typer

from zerolab.cli.output import (
    HereOption,
    JsonOption,
    ProgramOutput,
    RunsFolderOption,
    TargetArgument,
    WhichArgument,
    err,
    print_json,
)
from zerolab.errors import UsageError
from zerolab.training.contract.folder import LOG_FILE


def logs(
    stack: TargetArgument = None,
    which: WhichArgument = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until it has ended.")
    ] = False,
    here: HereOption = False,
    output: RunsFolderOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a submission's log, which stays on /shared after its pods are gone."""
    from zerolab.jobs.backends.cluster.submit import POLL_S
    from zerolab.jobs.target import find_target

    if follow and as_json:
        raise UsageError("--follow and --json exclude each other")
    target = find_target(stack, which, here, output)
    with target.open() as backend, ProgramOutput(sys.stdout) as printed:
        ref = backend.newest(target.which)
        offset = 0
        while True:
            state = backend.look(ref)
            text = backend.files.tail(f"{ref.folder}/{LOG_FILE}", offset)
            if as_json:
                print_json({**state.as_json(), "log": text.decode(errors="replace")})
                return
            offset += printed.write(text)
            if state.ended or not follow:
                break
            time.sleep(POLL_S)
    if not offset:
        err.print(f"{ref.run} {ref.id} has no log ({state.status}). {state.message}")

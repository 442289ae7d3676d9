"""zerolab logs"""

import sys
import time
from typing import Annotated

import typer

from zerolab.cli.output import JsonOption, LabArgument, WhichArgument, err, print_json
from zerolab.errors import UsageError
from zerolab.training.contract.folder import LOG_FILE


def logs(
    stack: LabArgument,
    which: WhichArgument = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until it has ended.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Print a submission's log, which stays on /shared after its pods are gone."""
    from zerolab.jobs.connect import reach, whoami
    from zerolab.jobs.files import open_files
    from zerolab.jobs.submissions import find_submission, look
    from zerolab.jobs.submit import POLL_S

    if follow and as_json:
        raise UsageError("--follow and --json exclude each other")
    kube = reach(stack)
    with open_files(kube) as files:
        ref = find_submission(files, which, whoami(kube))
        offset = 0
        while True:
            state = look(kube, files, ref)
            text = files.tail(f"{ref.folder}/{LOG_FILE}", offset)
            if as_json:
                print_json({**state.as_json(), "log": text.decode(errors="replace")})
                return
            offset += sys.stdout.buffer.write(text)
            sys.stdout.buffer.flush()
            if state.ended or not follow:
                break
            time.sleep(POLL_S)
    if not offset:
        status = "queued" if state.queued else state.status
        err.print(f"{ref.run} {ref.id} has no log ({status}). {state.message}")

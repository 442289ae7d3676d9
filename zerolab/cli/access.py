"""zerolab access"""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from zerolab.cli.output import ForceOption, JsonOption, StackArgument, duration_of, out, print_json
from zerolab.errors import UsageError, ZerolabError
from zerolab.lab.problems import suggest
from zerolab.lab.reader import read_lab
from zerolab.lab.stack import find_stack

_SHORTEST_S = 600  # Kubernetes issues no token for less


def access(
    stack: StackArgument,
    user: Annotated[
        str | None, typer.Argument(metavar="USER", help="One of the lab file's `users`.")
    ] = None,
    prometheus: Annotated[
        bool, typer.Option("--prometheus", help="Write a scrape configuration, for no user.")
    ] = False,
    expires: Annotated[
        str | None, typer.Option(metavar="T", help="Default: 90d, or 365d for Prometheus.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: <user>.kubeconfig."),
    ] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a member's kubeconfig, which expires and reaches only their own space."""
    from zerolab.jobs.backends.cluster.access import member_kubeconfig, scrape_config
    from zerolab.jobs.backends.cluster.connect import connect

    if bool(user) == prometheus:
        raise UsageError("give either USER or --prometheus")
    seconds = duration_of("--expires", expires or ("365d" if prometheus else "90d"))
    if seconds < _SHORTEST_S:
        raise UsageError(f"--expires: {expires} is too short", "use at least 10m")
    found = find_stack(stack)
    if user and (lab := read_lab(found).lab) and user not in lab.users:
        close = f"{suggest(user, lab.users).rstrip('?')}, or " if lab.users else ""
        fix = f"{close}add the name under `users:` and run `pulumi up -s {found.name}`"
        raise ZerolabError(f"{user} is not among the users in {found.label}", fix)
    file = output or Path(f"{user}.kubeconfig" if user else f"zerolab-{found.name}.scrape.yaml")
    if file.exists() and not force:
        raise ZerolabError(f"{file} would be replaced", "add --force, or use --output")

    kube = connect(found)
    if user:
        grant = member_kubeconfig(kube, found.name, user, seconds)
    else:
        authority = file.absolute().with_suffix(".crt")
        grant = scrape_config(kube, found.name, seconds, authority)
        authority.write_text(kube.server.authority)
    file.unlink(missing_ok=True)
    with open(file, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
        stream.write(grant.text)
    if as_json:
        print_json({"user": user, "path": str(file.absolute()), "expires": grant.expires})
        return
    out.print(f"Wrote {file}, which is a secret. It reaches {grant.server} until {grant.expires}.")
    if user:
        out.print(f"With it, {user} runs: export KUBECONFIG={shlex.quote(str(file.absolute()))}")
    else:
        out.print(f"Copy its job into prometheus.yml, and {authority.name} to its `ca_file`.")
    if grant.through:
        need = "an SSH login to" if user else "that port forwarded to the control plane, through"
        out.print(f"It needs {need} {grant.through}.")

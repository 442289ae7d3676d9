"""zerolab init"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from zerolab.cli.output import out
from zerolab.errors import UsageError
from zerolab.project.create import create_project

_STACK = "lab"
_PULUMI = """\
  pulumi login --local    # or the backend that you use
  export PULUMI_CONFIG_PASSPHRASE=...    # choose one, and keep it"""


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder for it.")],
    from_proxmox: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Also write the stack `lab`, from what this Proxmox cluster has. "
            "The token comes from PROXMOX_VE_API_TOKEN.",
        ),
    ] = None,
    ca_file: Annotated[Path | None, typer.Option(help="The cluster's pve-root-ca.pem.")] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Accept any certificate.")] = False,
    first_address: Annotated[
        str | None, typer.Option(help="Give the VMs addresses from this one on.")
    ] = None,
) -> None:
    """Write a new Pulumi project that uses the installed zerolab."""
    files: dict[str, bytes] = {}
    notes: list[str] = []
    if from_proxmox:
        from zerolab.project.draft import draft_files

        files, notes = draft_files(_STACK, from_proxmox, ca_file, insecure, first_address)
    elif ca_file or insecure or first_address:
        raise UsageError("--ca-file, --insecure and --first-address go with --from-proxmox")
    for file in create_project(folder, files):
        out.print(f"Wrote {file}")
    for note in notes:
        out.print(f"Note: {note}")
    out.print((_proxmox_steps if from_proxmox else _local_steps)(shlex.quote(str(folder))))


def _proxmox_steps(folder: str) -> str:
    return f"""
Read stacks/Pulumi.{_STACK}.yaml, and then:

  cd {folder}
  zerolab tools install && eval "$(zerolab tools env {_STACK})"
  zerolab doctor {_STACK}
{_PULUMI}
  pulumi stack init {_STACK} && pulumi up
  zerolab verify {_STACK} && zerolab train {_STACK} first"""


def _local_steps(folder: str) -> str:
    return f"""
To deploy its `local` lab on stand-in machines (Linux, as root):

  cd {folder}
  zerolab tools install && eval "$(zerolab tools env)"
  zerolab sandbox up
{_PULUMI}
  pulumi stack init local && pulumi up
  zerolab verify local && zerolab train local demo

To remove it: zerolab sandbox down --delete && pulumi stack rm local --force --preserve-config
Or, with the [train] extra and no cluster: zerolab train local demo --here"""

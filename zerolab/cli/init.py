"""zerolab init"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from zerolab.cli.output import out
from zerolab.project.create import create_project


def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a new Pulumi project that uses the installed zerolab."""
    for file in create_project(folder):
        out.print(f"Wrote {file}")
    out.print(f"""
To deploy its `local` lab on stand-in machines (Linux, as root):

  cd {shlex.quote(str(folder))}
  zerolab tools install && eval "$(zerolab tools env)"
  zerolab sandbox up
  pulumi login --local    # or the backend that you use
  export PULUMI_CONFIG_PASSPHRASE=...
  pulumi stack init local && pulumi up
  zerolab train local demo

Or, with the [train] extra and no cluster: zerolab train local demo --here""")

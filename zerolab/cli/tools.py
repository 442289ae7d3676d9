"""zerolab tools"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from zerolab.cli.output import err
from zerolab.lab.stack import find_stack
from zerolab.plan.load import load_plan


def install() -> None:
    """Fetch Pulumi, the providers that this project's labs need, and the operators' CRDs."""
    from zerolab.project.create import pin_toolchain
    from zerolab.tools import pulumi

    pulumi.install()
    if any(map(_is_on_proxmox, Path("stacks").glob("Pulumi.*.yaml"))):
        pulumi.install_proxmox_plugin()
    if pin_toolchain(Path("Pulumi.yaml")):
        err.print("Added `toolchain: pip` to Pulumi.yaml, so that it works in any folder.")
    err.print('Pulumi is ready. To use it in this shell: eval "$(zerolab tools env)"')


def _is_on_proxmox(stack_file: Path) -> bool:
    """Without reading the lab, which may have problems yet."""
    return b"proxmox" in stack_file.read_bytes()


def env(
    stack: Annotated[
        str | None, typer.Argument(metavar="STACK", help="Also trust its proxmox.ca_file.")
    ] = None,
) -> None:
    """Print the shell settings with which `pulumi` finds those programs and this Python."""
    from zerolab.doctor.examine import proxmox_ca
    from zerolab.tools import pulumi

    # First, so that a lab file with a problem still leaves the shell its Pulumi.
    _export(pulumi.environment())
    if stack and (settings := load_plan(found := find_stack(stack)).lab.proxmox):
        _export(pulumi.trusting(proxmox_ca(settings, found)))


def _export(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")

"""zerolab sandbox"""

import os
from typing import Annotated

import typer

from zerolab.cli.output import JsonOption, StackArgument, out, print_json
from zerolab.errors import UsageError
from zerolab.lab.stack import find_stack
from zerolab.plan.load import load_plan

_LOCAL = "local"


def up(stack: StackArgument = _LOCAL, as_json: JsonOption = False) -> None:
    """Boot the stack's machines. The first time, build what they boot from."""
    from zerolab.sandbox import lifecycle

    found = find_stack(stack)
    plan = load_plan(found)
    if plan.source != "sandbox":
        raise UsageError(f"{found.label} takes its machines from {plan.source}, not from sandbox")
    assert plan.kubernetes
    hosts = lifecycle.up(found, list(plan.nodes), plan.kubernetes.for_new_lab)
    if as_json:
        print_json({"machines": {name: host.model_dump() for name, host in hosts.items()}})
        return
    for name, host in hosts.items():
        out.print(
            f"{name} is running at {host.address}; SSH reaches it at 127.0.0.1:{host.ssh_port}"
        )


def down(
    stack: StackArgument = _LOCAL,
    delete: Annotated[
        bool, typer.Option("--delete", help="Delete the disks too, /shared included.")
    ] = False,
) -> None:
    """Stop the machines. Their disks stay, so `up` brings the same lab back."""
    from zerolab.sandbox import lifecycle

    found = find_stack(stack)
    lifecycle.down(found, delete)
    out.print("The sandbox is down" + (", and its disks are gone." if delete else "."))
    if delete:
        out.print(
            f"If it was still deployed: pulumi stack rm {found.name} --force --preserve-config"
        )


def exec_(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="Put -- before it.")],
    stack: Annotated[str, typer.Option(help="A stack's name, or its file.")] = _LOCAL,
    machine: Annotated[str | None, typer.Option(help="Run it on this machine, as root.")] = None,
) -> None:
    """Run a command on the sandbox's network, which has no way out, or on one machine."""
    from zerolab.sandbox import lifecycle

    line = lifecycle.exec_command(find_stack(stack), command, machine)
    os.execvp(line[0], line)


def build() -> None:
    """Only build what the machines boot from."""
    from zerolab.sandbox.template import build_template

    build_template()

"""zerolab secret"""

import sys
from typing import Annotated

import typer

from zerolab.cli.output import JsonOption, LabArgument, out, print_json
from zerolab.errors import UsageError
from zerolab.lab.problems import either, suggest
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.plan.published import LAB_SECRETS

_MOST_CHARACTERS = 8192


def secret(
    stack: LabArgument,
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help=f"{either(LAB_SECRETS)}. None lists them.")
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Take it away.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Give your own jobs a hub token or a tracker's key, from a prompt or standard input."""
    from zerolab.jobs.backends.cluster import own_secrets
    from zerolab.jobs.backends.cluster.connect import reach, whoami

    if name not in (None, *LAB_SECRETS):
        # Without the word itself, which may be the secret.
        raise UsageError("that is not the name of a secret", suggest(name or "", LAB_SECRETS))
    if delete and not name:
        raise UsageError("--delete needs NAME", f"use {either(LAB_SECRETS)}")
    user = whoami(kube := reach(stack))
    if name and user == ADMINISTRATOR:
        fix = f"run `pulumi config set --secret zerolab:{name}`, and `pulumi up`"
        raise UsageError("the administrator's jobs have the lab's secrets", fix)
    if name:
        own_secrets.set_secret(kube, user, name, None if delete else _read(name))
    own = own_secrets.own_names(kube, user)
    sources = {
        each: "own" if each in own else "lab"
        for each in LAB_SECRETS
        if own_secrets.has_secret(kube, user, each)
    }
    if as_json:
        print_json({"secrets": sources})
        return
    words = {"own": "your own", "lab": "the lab's"}
    listed = ", ".join(f"{each} ({words[source]})" for each, source in sources.items())
    out.print(f"Jobs that you submit from now on get: {listed or 'no secret'}")


def _read(name: str) -> str:
    typed = (
        typer.prompt(name, hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.read()
    )
    value = str(typed).strip()
    if not (0 < len(value) <= _MOST_CHARACTERS and value.isascii() and value.isprintable()):
        raise UsageError(f"that is no {name}", "give it alone, as one line of ASCII")
    return value

"""zerolab web"""

import contextlib
import signal
from typing import Annotated

import typer

from zerolab.cli.output import JsonOption, LabArgument, err, out, print_json

_PORT = 8400


def web(
    stack: LabArgument,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help=f"On loopback. Default: {_PORT}, if it is free."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the lab as a page on this computer, until Ctrl-C: cards, queue, runs and usage."""
    from zerolab.jobs.backends.cluster.connect import named
    from zerolab.jobs.servers import listen_on_loopback
    from zerolab.jobs.target import Target
    from zerolab.lab.stack import Stack
    from zerolab.web.pages import Pages
    from zerolab.web.server import Server

    target, lab = Target(stack, None), named(stack)
    with target.open():  # so that a lab which cannot be reached is an error here
        server = Server(listen_on_loopback(port, _PORT))
    name, own = (lab.name, lab) if isinstance(lab, Stack) else (lab.lab, None)
    server.answer = Pages(name, server.token, target.open, own).answer
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with server, contextlib.suppress(KeyboardInterrupt):
        if as_json:
            print_json({"ok": True, "url": server.url})
        else:
            out.print(server.url)
        err.print("Whoever has this address, on this computer, acts as you. Ctrl-C closes it.")
        server.serve_forever()

"""The commands, by name."""

import logging
import os

import typer

from zerolab.cli import (
    dashboard,
    files,
    init,
    logs,
    plan,
    sandbox,
    status,
    stop,
    tools,
    train,
    verify,
)
from zerolab.cli.output import reporting_errors


def _group(text: str) -> typer.Typer:
    return typer.Typer(
        help=text,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


app = _group("Plan a lab, check it and train on it. `pulumi up` deploys it.")
for _command in (
    *(init.init, plan.plan, verify.verify, train.train, status.status, logs.logs, stop.stop),
    *(dashboard.dashboard, files.put, files.get, files.ls),
):
    app.command()(reporting_errors(_command))

for _name, _text, _commands in (
    (
        "sandbox",
        "Stand-in machines on this computer. Needs Linux and root.",
        (sandbox.up, sandbox.down, sandbox.exec_, sandbox.build),
    ),
    ("tools", "The pinned Pulumi and its provider.", (tools.install, tools.env)),
):
    app.add_typer(_inner := _group(_text), name=_name)
    for _member in _commands:
        _inner.command(_member.__name__.rstrip("_"))(reporting_errors(_member))


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    log = logging.getLogger("zerolab")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    app()

"""The commands, by name. Only the one that is asked for is imported."""

import atexit
import gc
import logging
import os
import sys
import traceback
from collections import UserDict
from importlib import import_module
from typing import Annotated, Any

import typer

# Each command's module in this package, and its function there.
_COMMANDS = {
    "init": "init.init",
    "plan": "plan.plan",
    "doctor": "doctor.doctor",
    "verify": "verify.verify",
    "data": "data.data",
    "train": "train.train",
    "eval": "eval.eval_",
    "export": "export.export",
    "access": "access.access",
    "submit": "submit.submit",
    "shell": "shell.shell",
    "notebook": "notebook.notebook",
    "serve": "serve.serve",
    "infer": "infer.infer",
    "status": "status.status",
    "web": "web.web",
    "usage": "usage.usage",
    "notify": "notify.notify",
    "logs": "logs.logs",
    "report": "report.report",
    "bench": "bench.bench",
    "stop": "stop.stop",
    "dashboard": "dashboard.dashboard",
    "put": "files.put",
    "get": "files.get",
    "ls": "files.ls",
    "rm": "files.rm",
    "share": "files.share",
    "secret": "secret.secret",
    "checkpoints": "checkpoints.checkpoints",
    "drift": "drift.drift",
    "estimate": "estimate.estimate",
    "check-config": "check_config.check_config",
    "drift schedule": "drift.schedule",
}
# A member, who has one lab, need not name it to these.
_FOR_MEMBERS = (
    *("status", "logs", "report", "stop", "dashboard", "train", "shell", "serve"),
    *("put", "get", "ls", "checkpoints", "bench", "data", "eval", "export"),
    *("rm", "share", "secret", "notebook", "web", "usage", "notify"),
)
# Each group's help, and its functions in the module of its name.
_GROUPS = {
    "sandbox": (
        "Stand-in machines on this computer. Needs Linux and root.",
        ("up", "down", "exec_", "build"),
    ),
    "node": ("Maintenance of one of the lab's machines.", ("drain", "resume", "update")),
    "tools": ("The pinned Pulumi and its providers.", ("install", "env")),
}
_PLAIN: dict[str, Any] = {
    "no_args_is_help": True,
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
}


def _add(group: typer.Typer, name: str, place: str) -> None:
    from zerolab.cli.output import reporting_errors

    module, function = place.split(".")
    command = getattr(import_module(f"zerolab.cli.{module}"), function)
    group.command(name, short_help=command.__doc__)(reporting_errors(command))


class _OnDemand(UserDict[str, Any]):
    """Has every name from the start, for Typer to suggest from."""

    def __getitem__(self, name: str) -> Any:
        if name in _GROUPS:
            text, functions = _GROUPS[name]
            holder = typer.Typer(name=name, help=text, **_PLAIN)
            for function in functions:
                _add(holder, function.rstrip("_"), f"{name}.{function}")
        else:
            holder = typer.Typer(**_PLAIN)
            _add(holder, name, _COMMANDS[name])
        return typer.main.get_command(holder)


class _Commands(typer.core.TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _OnDemand(dict.fromkeys([*_COMMANDS, *_GROUPS]))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        # `drift` takes stacks as its arguments, so it cannot be a group.
        if args[:2] == ["drift", "schedule"]:
            args = ["drift schedule", *args[2:]]
        if args[0] in _FOR_MEMBERS:
            from zerolab.cli.which_lab import with_lab

            args = [args[0], *with_lab(args[1:])]
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_Commands, help="Plan a lab, check it and train on it. `pulumi up` deploys it.", **_PLAIN
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(f"zerolab {metadata.version('zerolab')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from zerolab.cli.output import err

        err.print(self.format(record))


def main() -> None:
    # A short command is mostly imports, whose objects are not garbage: neither now nor at the exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Or pydantic reads the entry points of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    log = logging.getLogger("zerolab")
    log.addHandler(_Notes())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        app()
    except Exception:  # whose message may quote a file or an endpoint
        from zerolab.cli.output import err

        err.print(traceback.format_exc(), end="")
        sys.exit(1)

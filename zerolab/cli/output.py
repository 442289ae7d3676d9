"""What the commands share: their common arguments, and how they print."""

import codecs
import contextlib
import functools
import io
import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NoReturn, ParamSpec, TextIO

import typer
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from zerolab.checks import Check, exit_code
from zerolab.errors import UsageError, ZerolabError
from zerolab.lab.problems import BadValueError, InvalidLabError, Problem
from zerolab.lab.units import parse_duration

StackArgument = Annotated[str, typer.Argument(metavar="STACK", help="A stack's name, or its file.")]
LabArgument = Annotated[
    str,
    typer.Argument(
        metavar="STACK",
        help="A stack's name or file, or a member's kubeconfig. With KUBECONFIG set, optional.",
    ),
]
TargetArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="STACK",
        help="A stack, a member's kubeconfig, or a run file in place of STACK and RUN. "
        "With --here, or with KUBECONFIG set, optional.",
    ),
]
RunArgument = Annotated[
    str | None, typer.Argument(metavar="RUN", help="A run of the lab file, or a run file.")
]
SubmissionArgument = Annotated[
    str | None, typer.Argument(metavar="RUN", help="A run's name or a submission's id.")
]
HereOption = Annotated[bool, typer.Option("--here", help="On this computer, with no lab.")]
RunsFolderOption = Annotated[
    Path | None,
    typer.Option("--output", metavar="DIR", help="With --here: where runs are. Default: runs/."),
]
WhichArgument = Annotated[
    str | None,
    typer.Argument(metavar="RUN", help="A run's name or a submission's id. Default: the newest."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace files that exist.")]

# Control characters but tab and newline, and the surrogates that stand for bytes in a file's name.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_Arguments = ParamSpec("_Arguments")


def printable(text: str) -> str:
    """Spells out what a terminal would obey, since files and endpoints may send anything."""
    return _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], text)


class _Console(Console):
    """Text stays text: it has no markup, and the only escape codes are those of styles and bars."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, **settings)

    def render_str(self, text: str, **settings: Any) -> Text:
        """Strings are escaped before a table measures them."""
        return super().render_str(printable(text.replace("\r\n", "\n")), **settings)

    def render(
        self, renderable: RenderableType, options: ConsoleOptions | None = None
    ) -> Iterable[Segment]:
        """For what was never a plain string here, such as a bar's label."""
        for text, style, control in super().render(renderable, options):
            yield Segment(text if control else printable(text), style, control)


out = _Console(soft_wrap=True)
err = _Console(soft_wrap=True, stderr=True)


class ProgramOutput(io.RawIOBase):
    """Prints another program's bytes as they come, in pieces that may end within a character.

    Its colours are left out, and each state of a progress bar gets a line."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        utf_8 = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
        self._decoder = io.IncrementalNewlineDecoder(utf_8, translate=True)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._print(self._decoder.decode(data))
        return len(data)

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._print(self._decoder.decode(b"", final=True))

    def _print(self, text: str) -> None:
        self._stream.buffer.write(printable(_COLOUR.sub("", text)).encode())
        self._stream.buffer.flush()


@contextlib.contextmanager
def guarding_the_terminal() -> Iterator[None]:
    """For code that relays a program's bytes. A pipe or a file still gets them unchanged."""
    with contextlib.ExitStack() as stack:
        for stream, redirect in (
            (sys.stdout, contextlib.redirect_stdout),
            (sys.stderr, contextlib.redirect_stderr),
        ):
            if stream.isatty():
                guarded = io.TextIOWrapper(io.BufferedWriter(ProgramOutput(stream)), "utf-8")
                stack.enter_context(redirect(stack.enter_context(guarded)))
        yield


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2), flush=True)


def reporting_errors(command: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    @functools.wraps(command)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        try:
            try:
                command(*args, **kwargs)
            except OSError as error:
                if error.filename is None:
                    raise
                raise UsageError(f"{error.filename}: {error.strerror}") from None
        except ZerolabError as error:
            if kwargs.get("as_json"):
                problems = (
                    error.problems
                    if isinstance(error, InvalidLabError)
                    else [Problem("", error.message, error.fix)]
                )
                print_json(
                    {
                        **_EMPTY.get(command.__name__, {}),
                        "ok": False,
                        "problems": list(map(asdict, problems)),
                    }
                )
            else:
                err.print(str(error))
            raise typer.Exit(error.exit_code) from None

    return run


EMPTY_PLAN: dict[str, object] = {
    "deploy_problems": [],
    "notes": [],
    "kubernetes": None,
    "nodes": {},
    "quota": {"hard": None, "planned": None},
    "runs": {},
    "parked": [],
}
# A command's fixed JSON keys are there also when it could not start.
_EMPTY: dict[str, dict[str, object]] = {
    "plan": EMPTY_PLAN,
    "check_config": {"ds_config": None, "notes": []},
    "data": {
        "notes": [],
        "rows_read": 0,
        "rows_kept": 0,
        "dropped": {},
        "lengths": dict.fromkeys(("p50", "p99", "max")),
        "samples": [],
    },
    "eval_": {
        **{name: {"loss": None, "exact_match": None} for name in ("base", "tuned")},
        "samples": [],
        "tasks": {},
    },
    "export": {"model_path": None},
    "usage": {"members": {}},
    "notebook": {"url": None},
    "web": {"url": None},
    "doctor": {"checks": []},
    "verify": {"checks": []},
    "drift": {"stacks": {}},
    "infer": {
        **dict.fromkeys(("requests", "failed", "prompt_tokens", "completion_tokens"), 0),
        "cost": None,
    },
    "train": {
        "status": "failed",
        "submission": None,
        "steps": 0,
        "metrics_path": None,
        "model_path": None,
    },
}
_EMPTY["submit"] = _EMPTY["train"]


def report_checks(checks: list[Check], as_json: bool) -> NoReturn:
    code = exit_code(checks)
    if as_json:
        print_json({"ok": not code, "checks": [asdict(check) for check in checks]})
    for check in () if as_json else checks:
        style = {"ok": None, "skipped": None, "warning": "yellow"}.get(check.status, "red")
        out.print(f"{check.status:8}{check.name:12}{check.message}", style=style)
        for line in check.fix.splitlines():
            out.print(f"{'':20}{line}")
    raise typer.Exit(code)


def table(*headings: str) -> Table:
    result = Table(box=None, pad_edge=False, show_header=any(headings))
    for heading in headings:
        result.add_column(heading, overflow="fold")
    return result


def print_table(content: Table) -> None:
    # A pipe has no width, and its reader wants each row on one line.
    _Console(width=None if out.is_terminal else 400).print(content)


def loss_text(step: Mapping[str, float | None]) -> str:
    """A step that fp16 skipped may have none."""
    return "-" if step.get("loss") is None else f"{step['loss']:.4f}"


def duration_of(option: str, written: str) -> int:
    """In seconds."""
    try:
        return parse_duration(written)
    except BadValueError as error:
        raise UsageError(f"{option}: {error}", error.fix) from None


def clock(at: float) -> str:
    """In this computer's zone, with the day unless it is today."""
    is_today = time.localtime(at)[:3] == time.localtime()[:3]
    return time.strftime("%H:%M" if is_today else "%H:%M on %Y-%m-%d", time.localtime(at))


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


@contextlib.contextmanager
def transfer_progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal; elsewhere a line at the start, every ten seconds and at the end."""
    from rich import progress

    columns = (progress.TextColumn("{task.description}", markup=False), progress.BarColumn())
    sizes = (
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    tasks: dict[str, progress.TaskID] = {}
    printed = -float("inf")
    with progress.Progress(*columns, *sizes, console=err, disable=not err.is_terminal) as bars:

        def update(label: str, done: int, total: int) -> None:
            nonlocal printed
            if label not in tasks:
                tasks[label] = bars.add_task(label, total=total)
            bars.update(tasks[label], completed=done)
            if not err.is_terminal and (done == total or time.monotonic() > printed + 10):
                printed = time.monotonic()
                err.print(f"Copying {label}: {done:,} of {total:,} bytes")

        yield update

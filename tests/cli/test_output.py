"""What a file or an endpoint says never reaches a terminal as its escape codes."""

import io
import json
import subprocess
import sys

import pytest
from labs import example, plan_of
from recorded import write_result
from rich import progress
from rich.text import Text
from typer.testing import CliRunner

from zerolab.cli import output
from zerolab.cli.main import app

RAW = "a\x1b]0;title\x07\x1b[2J\x9b1m\rb"
SHOWN = r"a\x1b]0;title\x07\x1b[2J\x9b1m\rb"


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


@pytest.fixture
def console(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    return output._Console(file=io.StringIO(), force_terminal=True, width=200)


@pytest.fixture
def submission(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    contract = plan_of(tmp_path, example()).runs["optimization-run"].contract
    folder = tmp_path / "runs/optimization-run/20260102-030405-abcd"
    contract.with_run(pods=None).write(folder / "contract")
    write_result(folder, "failed", RAW)
    return folder


def test_our_colours_and_the_line_breaks_stay(console):
    console.print(f"{RAW}\r\nc\udc9b\n", style="red", end="")
    assert console.file.getvalue() == f"\x1b[31m{SHOWN}\x1b[0m\n\x1b[31mc\\udc9b\x1b[0m\n"


def test_styled_text_and_a_bar_are_escaped_too(console):
    console.print(Text("a\x1b[2J"))
    column = progress.TextColumn("{task.description}", markup=False)
    with progress.Progress(column, console=console) as bar:
        bar.add_task("b\x1b[2J and more")
    printed = console.file.getvalue()
    assert r"a\x1b[2J" in printed and r"b\x1b[2J" in printed and "\x1b[2J" not in printed
    assert "\x1b[?25h" in printed  # the bar's own code, which shows the cursor again


def test_a_table_stays_aligned(capsys):
    rows = output.table("", "")
    rows.add_row(RAW, "1")
    rows.add_row("short", "2")
    output.print_table(rows)
    assert capsys.readouterr().out == f"{SHOWN}  1\n{'short':{len(SHOWN)}}  2\n"


def test_a_programs_bytes_may_be_cut_anywhere():
    stream = io.TextIOWrapper(io.BytesIO())
    with output.ProgramOutput(stream) as printed:
        for byte in "é\t\x1b[2J\r\n1%\r2%".encode() + b"\x9b\xc3":
            printed.write(bytes([byte]))
    assert stream.buffer.getvalue().decode() == "é\t\\x1b[2J\n1%\n2%\\x9b\\xc3"


def test_relayed_bytes_are_escaped_for_a_terminal_and_unchanged_for_a_pipe(monkeypatch):
    terminal, pipe = Terminal(io.BytesIO()), io.TextIOWrapper(io.BytesIO())
    monkeypatch.setattr(sys, "stdout", pipe)
    monkeypatch.setattr(sys, "stderr", terminal)
    with output.guarding_the_terminal():
        for stream in sys.stdout, sys.stderr:
            stream.buffer.write(b"\x1b[2J\xff")
            stream.buffer.flush()
        assert terminal.buffer.getvalue() == rb"\x1b[2J\xff"
    assert (pipe.buffer.getvalue(), sys.stderr, terminal.closed) == (
        b"\x1b[2J\xff",
        terminal,
        False,
    )


def test_logs_shows_the_codes_and_its_json_has_the_true_text(submission):
    text = "\x1b[36mray\x1b[0m\té\x1b[2J\n"
    (submission / "train.log").write_text(text)
    assert CliRunner().invoke(app, ["logs", "--here"], color=True).stdout == "ray\té\\x1b[2J\n"
    printed = CliRunner().invoke(app, ["logs", "--here", "--json"]).stdout
    assert "\x1b" not in printed and json.loads(printed)["log"] == text


@pytest.mark.parametrize("command", ["status", "logs"])
def test_the_error_of_a_run_is_escaped(submission, command):
    printed = CliRunner().invoke(app, [command, "optimization-run", "--here"]).output
    assert r"a\x1b]0;title\x07\x1b[2J" in printed and "\x1b" not in printed


def test_an_error_message_is_escaped(tmp_path):
    result = CliRunner().invoke(app, ["check-config", "--workers=1", str(tmp_path / f"{RAW}.json")])
    assert result.exit_code == 2 and SHOWN in result.stderr


def test_a_note_and_a_crash_are_escaped():
    script = f"""
import logging, zerolab.cli.main as cli
def crash():
    logging.getLogger("zerolab.any").warning({RAW!r})
    raise ValueError({RAW!r})
cli.app = crash
cli.main()
"""
    ended = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    lines = ended.stderr.splitlines()
    assert (ended.returncode, lines[0], lines[-1]) == (1, SHOWN, f"ValueError: {SHOWN}")

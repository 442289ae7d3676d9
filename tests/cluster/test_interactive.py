"""A member's shell and notebook, with real ssh, rsync and Chromium."""

import contextlib
import os
import pty
import random
import select
import signal
import socket
import time

import httpx
import pytest
from browser import browsing, serving
from lab_project import kill, wait_until
from playwright.sync_api import expect
from wheels import write_wheel


class Terminal:
    def __init__(self, member, *command):
        self._ours, theirs = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process, self._seen = member.start(*command, **streams), b""
        os.close(theirs)

    def expect(self, text, timeout_s=180):
        deadline = time.monotonic() + timeout_s
        while text.encode() not in self._seen:
            assert select.select([self._ours], [], [], max(0, deadline - time.monotonic()))[0], (
                self._seen
            )
            try:
                self._seen += os.read(self._ours, 4096)
            except OSError:
                pytest.fail(f"it ended without {text!r}: {self._seen}")
        self._seen = self._seen.partition(text.encode())[2]

    def type(self, line):
        os.write(self._ours, line.encode() + b"\r")

    def close(self):
        kill(self.process)
        self.process.wait()
        os.close(self._ours)


def terminal(member, *command):
    return contextlib.closing(Terminal(member, *command))


def test_a_shell_outlives_its_connection_and_exit_frees_its_pod(lab, ada):
    with terminal(ada, "zerolab", "shell") as first:
        first.expect(":/shared$")
        first.type("WORD=kept; echo $((6 * 7))")
        first.expect("42")
    [entry] = lab.report("status", "local")["queue"]
    assert (entry["user"], entry["run"], entry["status"]) == ("ada", "shell", "running")
    with terminal(ada, "zerolab", "shell") as second:
        second.expect(":/shared$")
        second.type("echo $WORD >~/word; exit 7")
        second.expect("[exited]")
        assert second.process.wait(120) == 7
    assert [e["size"] for e in ada.report("ls", "home/word")["entries"]] == [5]
    wait_until(lambda: not lab.objects("pods", "-A", "-l", "zerolab.io/run=shell"), "the pod to go")


def test_a_commands_exit_status_is_its_jobs_result(ada):
    ada.zerolab("shell", "-c", "exit 5", status=5)
    state = ada.report("status", "shell")["submissions"][-1]
    assert (state["status"], state["message"]) == ("failed", "its command ended with status 5")


def test_ssh_rsync_scp_and_a_port_forward_reach_a_shell_and_pip_installs_into_the_home(ada, ben):
    config = ada.folder / ada.write("ssh config", ada.zerolab("shell", "--ssh").stdout)
    ssh, host = ["ssh", "-F", config], "zerolab-local"
    try:
        (sent := ada.folder / "sent").mkdir(exist_ok=True)
        (sent / "a b.bin").write_bytes(content := random.Random(0).randbytes(5_000_000))
        wheel = write_wheel(sent, "extra", "WORD = 'from the home'")
        rsync = ["rsync", "-a", "-e", f"ssh -F '{config}'"]
        ada.run(*rsync, "sent", f"{host}:")
        ada.run(*rsync, f"{host}:/shared/home/sent/", "returned")
        ada.run("scp", "-F", config, f"{host}:sent/a b.bin", "copied")
        assert (ada.folder / "returned/a b.bin").read_bytes() == content
        assert (ada.folder / "copied").read_bytes() == content
        failed = ada.run(*ssh, host, f"pip install --no-index sent/{wheel.name}; ls none", status=2)
        assert "Successfully installed extra" in failed.stdout and "none" in failed.stderr

        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with terminal(ada, *ssh, "-L", f"{port}:localhost:8123", host) as prompt:
            prompt.expect(":~$")
            prompt.type("python -m http.server 8123 --bind 127.0.0.1")
            prompt.expect("Serving HTTP")
            url = f"http://127.0.0.1:{port}/sent/a b.bin"
            assert httpx.get(url, trust_env=False, timeout=60).content == content
            prompt.type("\x03")
            prompt.expect("Keyboard interrupt")
            prompt.type("exit 3")
            assert prompt.process.wait(60) == 3
        assert "no shell open" in ben.zerolab("shell", "--stdio", status=1).stderr
    finally:
        ada.zerolab("stop", "shell")
    assert "zerolab shell --ssh" in ada.run(*ssh, host, "true", status=255).stderr


def test_chromium_runs_a_cell_in_the_next_pod_which_is_entered_again_and_ends_when_idle(lab, ada):
    with serving(ada, "notebook", "--idle", "40s") as (first, process):
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    with serving(ada, "notebook") as (opened, process):
        assert opened["submission"] == first["submission"]
        lab.secrets["notebook token"] = opened["token"]
        address = opened["url"].partition("/lab")[0]
        assert httpx.get(f"{address}/api/contents", trust_env=False, timeout=60).status_code == 403
        with browsing() as page:
            page.goto(opened["url"])
            page.locator(".jp-LauncherCard[data-category=Notebook]").click()
            expect(page.get_by_text("Python 3 (zerolab) | Idle")).to_be_visible()
            page.locator(".jp-Notebook .cm-content").fill(
                "import extra, torch\n"
                "print(open('word').read().strip(), extra.WORD, torch.ones(3).sum())"
            )
            page.keyboard.press("Shift+Enter")
            expect(page.locator(".jp-OutputArea-output")).to_have_text(
                "kept from the home tensor(3.)"
            )
        told = process.communicate(timeout=240)[1]
    assert told.index("it ends in 20 s") < told.index("Nobody had used it for 40 s")
    assert (process.returncode, ada.state(opened["submission"])["status"]) == (0, "stopped")
    wait_until(lambda: not ada.queue(), "its quota to be free", 60)
    assert ada.report("status")["quota"]["used"]["pods"] == "1"


@pytest.mark.long
def test_work_keeps_a_shell_open_and_its_terminal_is_warned_before_it_ends(ada):
    with terminal(ada, "zerolab", "shell", "--idle", "30s") as prompt:
        prompt.expect(":/shared$")
        prompt.type("timeout 50 sh -c 'while :; do :; done'; echo $((6 * 7))")
        for text in "42", "it ends in 15 s", "Nobody had used it":
            prompt.expect(text)


@pytest.mark.long
def test_a_shell_ends_at_its_time_limit(ada):
    ended = ada.zerolab("shell", "--time", "150s", "-c", "echo begun; sleep 900", status=None)
    assert ended.returncode and "begun" in ended.stdout
    assert "time limit of 150s" in ended.stderr

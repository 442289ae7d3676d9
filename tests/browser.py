"""Debian's Chromium, kept to loopback."""

import contextlib
import json
import shutil

from lab_project import kill
from playwright.sync_api import expect, sync_playwright

_FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]


@contextlib.contextmanager
def browsing(**options):
    """Yields a page, which must have asked for nothing from elsewhere."""
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_FLAGS)
        with contextlib.closing(browser):
            page, asked = browser.new_page(**options), []
            page.set_default_timeout(120_000)
            page.on("request", lambda request: asked.append(request.url))
            yield page
    assert [url for url in asked if url.startswith("http") and "//127.0.0.1:" not in url] == []


@contextlib.contextmanager
def serving(user, *command):
    """Yields what a command that goes on serving has printed, and its process."""
    with user.start("zerolab", *command, "--port", "0", "--json") as process:
        try:
            lines = []
            while (line := process.stdout.readline()) not in ("}\n", ""):
                lines.append(line)
            assert line, process.stderr.read()
            report = json.loads("".join(lines) + line)
            assert report["ok"], report
            yield report, process
        finally:
            kill(process)

"""Runs in someone's file pod, as `python -c`, and tells them of their jobs through Apprise.

$NEWS is the keeper's file about them. $SETTINGS is theirs, with `urls`, `on` and `since`. With an
argument, it only sends a test message to the addresses on its standard input.
"""

import contextlib
import json
import logging
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import apprise

# A message that could not be delivered for so long is dropped.
_STALE_S = 86400
# `zerolab stop` writes the result after it has deleted the job.
_RESULT_S = 4
_KINDS = {"start": "info", "end": "success", "fail": "failure"}


def message(line: dict[str, Any], runs: Path) -> tuple[str, str, str]:
    """Which of `_KINDS` it is, a title and a body."""
    run, which = line["run"], line["submission"]
    if line["event"] == "started":
        return "start", f"{run} has started", f"{which} has left the queue."
    if line["event"] == "preempted":
        return "start", f"{run} was preempted", f"{which} waits, and will go on by itself."
    result = {"status": "failed", "error": "It left no result. `zerolab status` says why."}
    with contextlib.suppress(OSError, ValueError):
        result |= json.loads((runs / run / which / "result.json").read_bytes())
    body = f"{which} has ended. {result['error'] or ''}".strip()
    return "fail" if result["status"] == "failed" else "end", f"{run} {result['status']}", body


def send(url: str, kind: str, title: str, body: str) -> bool:
    return bool(
        apprise.Apprise(url).notify(
            body, f"zerolab: {title}", apprise.NotifyType(_KINDS[kind]), apprise.NotifyFormat.TEXT
        )
    )


def _lines(news: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, text in enumerate(news.read_bytes().splitlines(), 1):
        with contextlib.suppress(ValueError):
            yield number, json.loads(text)


def tell(news: Path, settings_file: Path, runs: Path) -> bool:
    """Returns whether all was delivered. No address gets a message twice."""
    settings, file = json.loads(settings_file.read_bytes()), Path(f"{settings_file}.told")
    told: dict[str, int] = json.loads(file.read_bytes()) if file.exists() else {}
    told = {url: told.get(url, 0) for url in settings["urls"]}
    written_ns, failed = news.stat().st_mtime_ns, set[str]()
    for number, line in _lines(news):
        is_wanted = line["time"] > max(settings["since"], time.time() - _STALE_S)
        for url in (url for url in told.keys() - failed if is_wanted and told[url] < number):
            if line["event"] == "ended":
                time.sleep(min(_RESULT_S, max(0, line["time"] + _RESULT_S - time.time())))
            kind, title, body = message(line, runs)
            if kind in settings["on"] and not send(url, kind, title, body):
                failed.add(url)
            else:
                told[url] = number
    (draft := file.with_name(f".partial-{file.name}")).write_text(json.dumps(told))
    # The pod's loop starts this again while the news are newer.
    os.utime(draft, ns=(0, 0) if failed else (written_ns, written_ns))
    draft.replace(file)
    return not failed


def send_tests(urls: list[str]) -> None:
    """Exits at the first that fails, with one line that says why."""
    for place, url in enumerate(urls, 1):
        with apprise.LogCapture(level=logging.WARNING, fmt="%(message)s") as log:  # type: ignore[no-untyped-call]
            if not send(url, "start", "test", "Messages about your jobs will arrive here."):
                cause = " ".join(log.getvalue().split()).rstrip(".") or "Apprise gives no cause"
                sys.exit(f"the lab could not deliver a test message to address {place}: {cause}")


if __name__ == "__main__":
    if sys.argv[1:]:
        send_tests(json.loads(sys.stdin.readline()))
    else:
        given = os.environ
        sys.exit(not tell(Path(given["NEWS"]), Path(given["SETTINGS"]), Path("/shared/runs")))

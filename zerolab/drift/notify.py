"""Tells people when a lab's answer has changed, and tells a monitor that the check has run."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import apprise
import httpx
from filelock import FileLock

from zerolab.cache import fingerprint
from zerolab.drift.describe import details, headline
from zerolab.drift.report import Report
from zerolab.errors import UsageError
from zerolab.lab.stack import Stack

NOTIFY_VARIABLE = "ZEROLAB_NOTIFY"
HEARTBEAT_VARIABLE = "ZEROLAB_HEARTBEAT"
_KINDS = {"clean": "success", "drifted": "failure", "unknown": "warning"}
_TIMEOUT_S = 15


def state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "zerolab"


def check_addresses(urls: Sequence[str], heartbeat: str | None, option: str = "--notify") -> None:
    """No message quotes one, since most hold a secret."""
    for number, url in enumerate(urls, 1):
        if not apprise.Apprise().add(url):
            raise UsageError(
                f"{option}: address {number} of {len(urls)} is not one that Apprise can send to",
                "write a webhook as jsons://HOST/PATH, and mail as mailtos://USER:PASSWORD@DOMAIN",
            )
    try:
        usable = not heartbeat or (
            (url_ := httpx.URL(heartbeat)).host and url_.scheme[:4] == "http"
        )
    except httpx.InvalidURL:
        usable = False
    if not usable:
        raise UsageError("--heartbeat is not a web address", "write it like https://HOST/PATH")


def send(url: str, title: str, body: str, kind: str = "info") -> bool:
    return bool(apprise.Apprise(url).notify(body, f"zerolab {title}", apprise.NotifyType(kind)))


def answer(report: Report) -> str:
    """Leaves out what moves by itself, such as a disk's percentage or the words of an error."""
    return fingerprint(
        sorted(repr((c.resource, c.field, c.expected, c.actual)) for c in report.changes),
        sorted({(warning.resource, warning.field) for warning in report.warnings}),
        sorted({entry.resource for entry in report.unknown}),
    )


def announce(
    reports: Mapping[Stack, Report], urls: Sequence[str], heartbeat: str | None
) -> Iterator[str]:
    """Yields what could not be delivered. That is tried again after the next check."""
    delivered = True
    for stack, report in reports.items():
        for number, url in enumerate(urls, 1):
            if not _tell(stack, report, url):
                delivered = False
                yield f"the message about {stack.name} did not reach address {number}"
    # With messages lost, the monitor's own alarm is the way left to reach someone.
    if heartbeat and delivered:
        try:
            httpx.get(heartbeat, timeout=_TIMEOUT_S, follow_redirects=True).raise_for_status()
        except httpx.HTTPError as error:
            yield f"the heartbeat did not arrive: {type(error).__name__}"


def _tell(stack: Stack, report: Report, url: str) -> bool:
    (folder := state_dir() / "told").mkdir(parents=True, exist_ok=True)
    file = folder / f"{stack.name}-{fingerprint(str(stack.file), url)}.json"
    with FileLock(file.with_suffix(".lock"), timeout=_TIMEOUT_S * 8):
        told = json.loads(file.read_text())["answer"] if file.exists() else answer(Report())
        if told == answer(report):
            return True
        body = "\n".join(details(stack.name, report)) or "It is as it was deployed again."
        if not send(url, headline(stack.name, report), body, _KINDS[report.status]):
            return False
        (draft := file.with_suffix(".new")).write_text(
            json.dumps({"format_version": 1, "answer": answer(report)})
        )
        draft.replace(file)
    return True

"""Where someone is told of their jobs. Their file pod reads these settings, and sends."""

import json
import time
from collections.abc import Sequence

from zerolab.errors import UnreachableError
from zerolab.jobs.backends.cluster.connect import file_pod
from zerolab.jobs.storage.files import Files
from zerolab.kube import Kube
from zerolab.plan.spaces import NOTIFY_SETTINGS, namespace_of

EVENTS = ("start", "end", "fail")


def read_settings(files: Files) -> tuple[list[str], list[str]]:
    """The addresses, and the events."""
    settings = json.loads(files.tail(NOTIFY_SETTINGS) or "{}")
    return settings.get("urls", []), settings.get("on", [])


def turn_on(kube: Kube, files: Files, urls: Sequence[str], events: Sequence[str]) -> None:
    """Only once a test message has got there from the lab."""
    test = ["bash", "-c", '"$PYTHON" -c "$NOTIFIER" test']
    with kube.execute(namespace_of(files.user), file_pod(kube, files.user), test) as process:
        process.send(json.dumps(urls).encode() + b"\n")
        succeeded, printed = process.finish()
    if not succeeded:
        fix = "check the address, and that the lab's pods can reach it; nothing was changed"
        raise UnreachableError(printed.rpartition("\n")[2], fix)
    settings = {"format_version": 1, "urls": urls, "on": events, "since": time.time()}
    files.write(NOTIFY_SETTINGS, json.dumps(settings))


def turn_off(files: Files) -> None:
    for path in filter(files.stat, (NOTIFY_SETTINGS, f"{NOTIFY_SETTINGS}.told")):
        files.ask("remove", path=path)

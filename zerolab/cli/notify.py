"""zerolab notify"""

from typing import Annotated

import typer

from zerolab.cli.output import JsonOption, LabArgument, out, print_json
from zerolab.errors import UsageError
from zerolab.lab.problems import either, suggest


def notify(
    stack: LabArgument,
    urls: Annotated[
        list[str] | None,
        typer.Argument(metavar="URL...", help="Apprise addresses. None shows what is set."),
    ] = None,
    on: Annotated[
        str, typer.Option(metavar="EVENTS", help="Which of these to be told of.")
    ] = "start,end,fail",
    off: Annotated[bool, typer.Option("--off", help="Forget the addresses.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Be told when your jobs start, end or fail: by mail, Slack, ntfy, a webhook and more."""
    from zerolab.drift.notify import check_addresses
    from zerolab.jobs import notifications
    from zerolab.jobs.backends.cluster.connect import open_files, reach
    from zerolab.jobs.backends.cluster.queue import require_keeper

    asked = on.lower().replace(",", " ").split()
    for word in asked or [on]:
        if word not in notifications.EVENTS:
            raise UsageError(f"--on: {word!r} is no event", suggest(word, notifications.EVENTS))
    if off and urls:
        raise UsageError("--off takes no address")
    check_addresses(urls or [], None, "URL")
    require_keeper(kube := reach(stack), "messages")
    with open_files(kube) as files:
        if urls:
            notifications.turn_on(kube, files, urls, asked)
        elif off:
            notifications.turn_off(files)
        addresses, events = notifications.read_settings(files)
    # Most addresses hold a secret.
    kinds = [url.partition("://")[0] for url in addresses]
    if as_json:
        print_json({"ok": True, "addresses": kinds, "on": events})
    elif kinds:
        out.print(f"You are told by {', '.join(kinds)} when your jobs {either(events)}.")
    else:
        out.print("You are not told of your jobs. To be, give an Apprise address.")

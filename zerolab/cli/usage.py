"""zerolab usage"""

import csv
import sys
import time
from dataclasses import asdict, fields
from typing import Annotated, Literal

import typer
from rich.filesize import decimal

from zerolab.cli.output import JsonOption, LabArgument, out, print_json, print_table, table
from zerolab.errors import UsageError

_WHEN = "A date like 2027-01-31, a month like 2027-01, or so long ago, like 30d."


def usage(
    stack: LabArgument,
    since: Annotated[
        str | None, typer.Option(metavar="T", help=f"{_WHEN} Default: always.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="T", help="Likewise, and not included. Default: now.")
    ] = None,
    by: Annotated[
        Literal["day", "week", "month"] | None, typer.Option(help="A line for each such period.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List each member's GPU-hours, jobs and storage."""
    from zerolab.jobs.backends.cluster.connect import open_files, reach
    from zerolab.jobs.backends.cluster.queue import require_keeper
    from zerolab.jobs.submissions import timestamp
    from zerolab.jobs.usage import Usage, moment, periods, read_accounts, with_storage_now

    if as_csv and as_json:
        raise UsageError("--csv and --json exclude each other")
    now = time.time()
    start = 0 if since is None else moment("--since", since, now)
    end = now if until is None else min(now, moment("--until", until, now))
    if start >= end:
        raise UsageError(f"--since {since} is not before {until or 'now'}", "use an earlier one")
    require_keeper(kube := reach(stack), "accounts")
    with open_files(kube) as files:
        accounts = read_accounts(files, start)
        accounts = with_storage_now(accounts, files, now) if end == now else accounts
    first = min(end, max(start, accounts.first or end))
    total = accounts.between(start, end)
    parts = {day: accounts.between(*span) for day, *span in (periods(first, end, by) if by else ())}
    if as_json:
        each = {day: {user: asdict(u) for user, u in used.items()} for day, used in parts.items()}
        span = {"since": timestamp(start or first), "until": timestamp(end)}
        members = {user: asdict(used) for user, used in total.items()}
        print_json({"ok": True, **span, "members": members, "periods": each})
        return
    lines = [
        ([day] * bool(by), user, used)
        for day, members in (parts if by else {"": total}).items()
        for user, used in members.items()
    ]
    if as_csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow([*filter(None, [by]), "member", *(field.name for field in fields(Usage))])
        writer.writerows([*day, user, *asdict(used).values()] for day, user, used in lines)
        return
    headings = ("Member", "GPU-hours", "CPU-hours", "Jobs", "Storage")
    rows = table(*([by.capitalize()] if by else []), *headings)
    for day, user, used in lines:
        hours = (f"{amount:,.2f}" for amount in (used.gpu_hours, used.cpu_hours))
        rows.add_row(*day, user, *hours, str(used.jobs), decimal(used.storage_bytes))
    if lines:
        print_table(rows)
    else:
        out.print("Nothing was used in that time.")

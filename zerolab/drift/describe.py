"""A report as text, for a terminal or a message, and as JSON."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby

from zerolab.drift.report import HERE, Change, Command, Report
from zerolab.plan.cluster.kubernetes import describe_support, support_ends


def repair(name: str, report: Report) -> list[Command]:
    """In the order in which to run them."""
    up = Command(HERE, shlex.join(["pulumi", "up", "--refresh", "-s", name]))
    return [*report.commands, up] if report.changes else []


def as_json(name: str, report: Report) -> dict[str, object]:
    return {
        "status": report.status,
        **asdict(report),
        "support_ends": report.kubernetes and str(support_ends(report.kubernetes)),
        "repair": list(map(asdict, repair(name, report))),
    }


def headline(name: str, report: Report) -> str:
    counts = ((len(report.changes), "change"), (len(report.warnings), "warning"))
    found = ", ".join(f"{count} {noun}{'s' * (count > 1)}" for count, noun in counts if count)
    return f"{name}: {report.status}{f' ({found})' if found else ''}"


def details(name: str, report: Report) -> Iterator[str]:
    if report.unknown:
        yield "Could not check:"
    for entry in report.unknown:
        yield from (f"  {line}" for line in f"{entry.resource}: {entry.message}".splitlines())
        yield from (f"    {line}" for line in entry.fix.splitlines())
    yield from _list("The lab differs from what was deployed:", report.changes)
    yield from _list("Warnings:", report.warnings)
    if any(warning.field.startswith("certificate /") for warning in report.warnings):
        yield "  `pulumi up --refresh` renews the cluster's certificates, but for its CA"
    if report.ignored:
        yield f"Left out, by drift.ignore: {len(report.ignored)}"
    yield from _list(
        "The file has changes that were not deployed:", report.undeployed, "deployed", "file"
    )
    if report.changes:
        yield "To repair it, run in this order:"
    for where, commands in groupby(repair(name, report), lambda command: command.where):
        yield f"  # on {where}{'' if where == HERE else ', as root'}"
        yield from (f"  {command.command}" for command in commands)
    if report.steps:
        also = ", with the file's changes" if report.changes and report.undeployed else ""
        yield f"`pulumi up{' --refresh' if report.changes else ''}` would{also}:"
        yield from (f"  {step.action} {step.resource}" for step in report.steps)
    elif report.changes and report.undeployed:
        yield "That also deploys the file's changes."
    yield from (f"Caution: {caution}" for caution in report.cautions)
    if report.kubernetes and not any(warning.field == "support" for warning in report.warnings):
        yield describe_support(report.kubernetes)


def _list(
    title: str, changes: list[Change], old: str = "expected", new: str = "actual"
) -> Iterator[str]:
    if changes:
        yield title
    for change in changes:
        yield f"  {change.resource} {change.field}"
        for label, value in (old, change.expected), (new, change.actual):
            yield f"    {label + ':':10}{'(none)' if value is None else value}"

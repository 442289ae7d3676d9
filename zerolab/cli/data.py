"""zerolab data"""

import os
from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer
from rich.text import Text

from zerolab.cli.output import (
    HereOption,
    JsonOption,
    RunArgument,
    TargetArgument,
    err,
    out,
    print_json,
    printable,
    transfer_progress,
)
from zerolab.lab.problems import Problem
from zerolab.training.contract.preview import Preview, Sample

_BAR_WIDTH = 40
_SHORTEST_BIN = 16
_SHOWN_CHARACTERS = 1200
"""Of one segment."""


def data(
    stack: TargetArgument = None,
    run: RunArgument = None,
    here: HereOption = False,
    rows: Annotated[
        int,
        typer.Option(min=0, max=10_000, metavar="N", help="How many rows of each file to show."),
    ] = 3,
    first: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Read only so many rows of each file.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a run's rows as the model sees them, their lengths, and what would be dropped."""
    from zerolab.jobs.data_preview import preview_data
    from zerolab.jobs.planned import plan_target
    from zerolab.jobs.target import find_target

    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # for a few small files
    planned = plan_target(find_target(stack, run, here), check_memory=False)[0]
    with transfer_progress() as progress:
        preview = preview_data(planned, rows, first, progress)
    limit, report = planned.run.training.sequence_length, preview.report
    if first:
        notes = (*report.notes, f"no more than the first {first:,} rows of each file were read")
        report = report.model_copy(update={"notes": notes})
    key = planned.run.request.path.key("data")
    if as_json:
        print_json(
            {
                "ok": not preview.problems,
                "problems": [asdict(Problem(key, message, "")) for message in preview.problems],
                **report.model_dump(),
                "sequence_length": limit,
                **preview.model_dump(include={"lengths", "samples"}),
            }
        )
    else:
        for sample in preview.samples:
            _print_sample(sample)
        if preview.rows_by_length:
            _print_lengths(preview, limit)
            out.print("\n".join(report.lines()))
        for message in preview.problems:
            err.print(f"{key}: {message}", style="red")
    raise typer.Exit(int(bool(preview.problems)))


def _print_sample(sample: Sample) -> None:
    """Without colours, what is learned stands in «these»."""
    has_colour = out.color_system and not out.no_color
    text = Text()
    for segment in sample.segments:
        shown, half = segment.text, _SHOWN_CHARACTERS // 2
        if (hidden := len(shown) - _SHOWN_CHARACTERS) > half:
            shown = f"{shown[:half]} [{hidden:,} more characters] {shown[-half:]}"
        if segment.learned and not has_colour:
            shown = f"«{shown}»"
        text.append(printable(shown), style="black on green" if segment.learned else "")
    out.print(f"{sample.data}, {sample.place}{', rejected' * sample.rejected}", style="bold")
    out.print(text, end="\n\n")


def _print_lengths(preview: Preview, limit: int) -> None:
    """Each bar reaches twice as far as the one before, and one ends at `sequence_length`."""
    bins: Counter[int] = Counter()
    for length, count in preview.rows_by_length.items():
        end = max(_SHORTEST_BIN, 1 << (length - 1).bit_length())
        bins[min(end, limit) if length <= limit else end] += count
    out.print(
        "Tokens in a row: median {p50:,}, 99% up to {p99:,}, longest {max:,}".format(
            **preview.lengths
        )
    )
    for end, count in sorted(bins.items()):
        bar = "█" * max(1, round(_BAR_WIDTH * count / max(bins.values())))
        over = f"  over the sequence_length of {limit:,}" if end > limit else ""
        out.print(f"  up to {end:>9,} {count:>9,}  {bar}{over}", style="yellow" if over else None)
    out.print()

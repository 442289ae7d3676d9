"""zerolab check-config"""

from pathlib import Path
from typing import Annotated

import typer

from zerolab.cli.output import JsonOption, err, print_json
from zerolab.lab.deepspeed_file import read_deepspeed_file, with_lines
from zerolab.lab.problems import InvalidLabError
from zerolab.models.lock import read_model
from zerolab.plan.deepspeed import Values, examine, resolve, split_batch, unsupported_by_loop


def check_config(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A DeepSpeed JSON file.")],
    workers: Annotated[int, typer.Option(metavar="N", min=1, help="Ranks, over all hosts.")],
    model: Annotated[
        str | None,
        typer.Option(metavar="M", help='A hub name, a folder or a config.json, for "auto" sizes.'),
    ] = None,
    global_batch: Annotated[
        int | None, typer.Option(metavar="G", min=1, help="Rows in one optimizer step.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check a DeepSpeed file and print it resolved."""
    written = read_deepspeed_file(file)
    hidden_size = read_model(model).hidden_size if model else None
    examined = examine(written)
    split = split_batch(examined, workers, global_batch)
    resolved = resolve(
        examined, Values(workers, split.micro_batch, split.accumulation, hidden_size=hidden_size)
    )
    # A batch that cannot be split leaves one that disagrees with the file: the same fault twice.
    faulty = {problem.path for problem in split.problems}
    later = [problem for problem in resolved.problems if problem.path not in faulty]
    if problems := with_lines(written, [*examined.problems, *split.problems, *later]):
        raise InvalidLabError(str(file), problems)
    notes = [*examined.notes, *split.notes, *resolved.notes]
    notes += [f"{p.path}: {p.message}" for p in unsupported_by_loop(resolved.config)]
    if as_json:
        print_json({"ok": True, "problems": [], "ds_config": resolved.config, "notes": notes})
        return
    print_json(resolved.config)
    for note in notes:  # apart from the config, so that it can be redirected into a file
        err.print(f"Note: {note}")

"""Reads Parquet files and the hub's data sets, a batch of records at a time."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zerolab.training.data.columns import ColumnNames
from zerolab.training.data.hub_names import WAY_AROUND_HUB, HubName, split_and_rows
from zerolab.training.data.lines import Records
from zerolab.training.data.values import BadRowError, Record
from zerolab.training.errors import RunError
from zerolab.training.patches.datasets_settings import confined

_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20
_HUB_TIMEOUT_S = 30


def parquet_records(file: Path, names: ColumnNames) -> Records:
    """Not through `datasets`, which takes a path for a pattern and reads a row group whole."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with (
            file.open("rb") as stream,
            ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False) as table,
        ):
            columns, unread = _needed(table.schema_arrow.names, names)
            batches = table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
            records = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, record in enumerate(records, 1):
                yield f"row {number}", _without_filling(record) | unread
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise RunError(f"{file} cannot be read as Parquet ({error}); export it again") from None


def _needed(columns: list[str], names: ColumnNames) -> tuple[list[str], Record]:
    """The columns to load, and a stand-in for the others, which may be large or hold images."""
    try:
        needed = set(names.of(columns).values()) or set(columns[:1])
    except BadRowError:  # for the first row to raise again, with its place
        needed = set(columns)
    unread = [name for name in columns if name not in needed]
    return [name for name in columns if name in needed], dict.fromkeys(unread, "not loaded")


def _without_filling(value: Any, depth: int = 0) -> Any:
    """Arrow gives each tool call the arguments of all others, as nulls, which templates write out.
    Those of a row and of a message stay, since they tell an empty value from a missing key."""
    if isinstance(value, list):
        return [_without_filling(item, depth) for item in value]
    if not isinstance(value, dict):
        return value
    kept = (item for item in value.items() if depth < 2 or item[1] is not None)
    return {key: _without_filling(item, depth + 1) for key, item in kept}


def hub_commit(name: HubName) -> str:
    import huggingface_hub as hub

    if name.revision and re.fullmatch("[0-9a-f]{40}", name.revision):
        return name.revision
    with _explained(name.repository):
        info = hub.dataset_info(name.repository, revision=name.revision, timeout=_HUB_TIMEOUT_S)
    return str(info.sha)


def hub_records(
    repository: str,
    commit: str,
    subset: str | None,
    split: str | None,
    names: ColumnNames,
    scratch: Path,
) -> Records:
    """Streamed, so only the tokens are kept. Without `split`, the one that is meant for testing."""
    import datasets

    with _explained(repository), confined(scratch):
        # The prefix keeps a local folder of the same name from being taken for it.
        splits = datasets.load_dataset(
            f"hf://datasets/{repository}",
            subset,
            revision=commit,
            streaming=True,
            cache_dir=str(scratch),
        )
        wanted = split or ("validation" if "validation" in splits else "test")
        part = split_and_rows(wanted)
        if not part or part[0] not in splits:
            raise RunError(
                f"{repository} has no split {wanted}, only {', '.join(splits)}; "
                f"name one in data_split, or write eval_data: {repository}:SPLIT"
            )
        table, rows = splits[part[0]], part[1]
        columns, unread = _needed(table.column_names or [], names)
        if columns:
            table = table.select_columns(columns)
        for number, record in itertools.islice(enumerate(table, 1), rows.start, rows.stop):
            yield f"row {number}", _without_filling(record) | unread


@contextlib.contextmanager
def _explained(repository: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except RunError:
        raise
    except errors.RevisionNotFoundError:
        raise RunError(f"{repository} has no such revision; correct what follows the @") from None
    except errors.RepositoryNotFoundError:
        raise RunError(
            f"the hub has no data set {repository}, or none that HF_TOKEN may read; "
            "check both, and if a file is meant, write its suffix"
        ) from None
    except Exception as error:  # these libraries pass on the errors of many others
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        is_subset = isinstance(error, ValueError) and re.search("Config name|BuilderConfig", cause)
        fix = "set data_subset" if is_subset else f"try again, {WAY_AROUND_HUB}"
        raise RunError(f"could not read {repository} from the hub ({cause}); {fix}") from None

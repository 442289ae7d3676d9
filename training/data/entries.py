"""Tokenises one file or data set to a folder, and says what became of its rows."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

from zerolab.training.contract.jobs import Train
from zerolab.training.contract.results import RowCounts
from zerolab.training.data.encoding import Encoded, Encoder
from zerolab.training.data.sources import Source
from zerolab.training.data.token_files import Row, write_rows
from zerolab.training.data.tokenizer import RunTokenizer
from zerolab.training.data.validate import Reading


class Watcher:
    """Sees the rows go by. `zerolab data` keeps the first."""

    most_rows: int | None = None
    """How many of each source to read."""

    def see(self, source: Source, place: str, row: Row) -> None:
        pass


def write_entry(
    source: Source, tokenizer: RunTokenizer, run: Train, folder: Path, watcher: Watcher
) -> None:
    reading = Reading(source.name, source.entry, run.method)
    encoder = Encoder(tokenizer, run, reading)

    def watched(encoded: Encoded) -> Iterator[Row]:
        for row in encoded[1]:
            watcher.see(source, encoded[0], row)
            yield row

    with tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as scratch:
        records = itertools.islice(source.records(reading, Path(scratch)), watcher.most_rows)
        examples = reading.examples(records)
        summary = write_rows(map(watched, encoder.rows(examples)), folder, tokenizer.controls)
    dropped = {reason: rows.count for reason, rows in reading.dropped.items()}
    kept = reading.rows_read - sum(dropped.values())
    summary.counts = RowCounts(rows_read=reading.rows_read, rows_kept=kept, dropped=dropped)
    summary.is_text = reading.format == "text"
    summary.lengths = dict(encoder.lengths)
    summary.stops = sorted(tokenizer.inner.convert_tokens_to_ids([*filter(None, encoder.stops)]))
    how = ", through the chat template" if encoder.templated_pairs else ""
    kind = reading.format if run.method == "sft" else "preferences"
    summary.remarks = [
        f"read as {kind}{how}: {summary.tokens:,} tokens, with a loss on {summary.learned:,}",
        *reading.notes(),
    ]
    if encoder.stops and run.chat_template and (tags := tokenizer.template.spelled_out()):
        summary.remarks.append(
            f"the chat template writes {' '.join(tags)} as plain text; to make tokens of them, "
            "list them in special_tokens"
        )
    summary.write(folder)

"""Tokenises a contract's data as its run would, and writes what `zerolab data` shows.

python -m zerolab.training.data.preview CONTRACT_FOLDER REQUEST_JSON
"""

import itertools
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from zerolab.training.contract.jobs import Train
from zerolab.training.contract.preview import PREVIEW_FILE, Preview, Request, Sample, Segment
from zerolab.training.contract.spec import Contract, TrainContract
from zerolab.training.data.entries import Watcher
from zerolab.training.data.preparation import Preparation
from zerolab.training.data.report import percentile
from zerolab.training.data.sources import Source
from zerolab.training.data.token_files import Row
from zerolab.training.errors import RunError


class _FirstRows(Watcher):
    def __init__(self, request: Request) -> None:
        self._wanted, self.most_rows = request.samples, request.most_rows
        self.rows: dict[str, list[tuple[str, Row]]] = defaultdict(list)
        """By the path that the run has."""

    def see(self, source: Source, place: str, row: Row) -> None:
        rows = self.rows[source.entry.path]
        ends_a_pair = row.is_rejected and rows and rows[-1][0] == place
        if len(rows) < self._wanted or ends_a_pair:
            rows.append((place, row))


def preview(contract: TrainContract, request: Request) -> Preview:
    assert contract.submission.model_path
    watcher = _FirstRows(request)
    try:
        model = Path(contract.submission.model_path)
        preparation = Preparation(contract, model, request.model_limit, watcher)
        preparation.tokenise()
    except RunError as error:
        return Preview(problems=[str(error)])
    lengths = sum((Counter(entry.summary.lengths) for entry in preparation.trained), Counter())
    shares = {"p50": 0.5, "p99": 0.99, "max": 1}
    return Preview(
        problems=preparation.problems,
        report=preparation.report(),
        lengths={name: percentile(lengths, share) for name, share in shares.items()},
        rows_by_length=lengths,
        samples=[
            Sample(
                data=name,
                line=int(place.split()[1]),
                place=place,
                rejected=row.is_rejected,
                segments=segments_of(preparation.tokenizer.inner, row),
            )
            for name in dict.fromkeys(entry.name for entry in preparation.trained)
            for place, row in watcher.rows[name]
        ],
    )


def segments_of(tokenizer: Any, row: Row) -> list[Segment]:
    """A token's text depends on those before it, so each part is decoded with all of them."""
    ids, segments, end, before = row.ids.tolist(), [], 0, ""
    for learned, run in itertools.groupby(row.learned.tolist()):
        end += len(list(run))
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False)
        text = text if end == len(ids) else text.rstrip("\ufffd")  # the next has the character
        segments.append(Segment(text=text[len(before) :], learned=learned))
        before = text
    return segments


if __name__ == "__main__":
    # Python's way to say that a module is absent. transformers would spend seconds on importing it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    read = Contract.read(Path(sys.argv[1])).of_kind(Train)
    found = preview(read, Request.model_validate_json(sys.argv[2]))
    Path(read.submission.folder, PREVIEW_FILE).write_text(found.model_dump_json(), "utf-8")

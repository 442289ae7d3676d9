"""What `zerolab data` asks of the code that tokenises, and what it gets back."""

from zerolab.training.contract.records import Record
from zerolab.training.contract.results import DataReport

PREVIEW_FILE = "preview.json"


class Request(Record):
    samples: int
    """Of each file or data set."""
    most_rows: int | None
    model_limit: int | None


class Segment(Record):
    text: str
    learned: bool


class Sample(Record):
    data: str
    line: int
    """In Parquet and on the hub, the row's number."""
    place: str
    rejected: bool = False
    segments: list[Segment]


class Preview(Record):
    problems: list[str]
    report: DataReport = DataReport(rows_read=0, rows_kept=0, dropped={})
    lengths: dict[str, int | None] = dict.fromkeys(("p50", "p99", "max"))
    rows_by_length: dict[int, int] = {}
    samples: list[Sample] = []

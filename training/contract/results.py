"""What a submission leaves behind: data.json, memory.json and result.json."""

from typing import Literal

from zerolab.training.contract.folder import MODEL_FOLDER
from zerolab.training.contract.records import Peaks, Record


class RankMemory(Record):
    """The most that one rank has held. The GPU's figures are PyTorch's, and None on a CPU."""

    rank: int
    gpu_allocated_bytes: int | None
    gpu_reserved_bytes: int | None
    host_bytes: int
    """Resident memory, which includes the pages of mapped files."""


class Memory(Record):
    """memory.json: the real peaks beside the plan's."""

    step: int
    """The last step that the figures cover."""
    predicted: Peaks | None
    ranks: tuple[RankMemory, ...]


DROP_REASONS = {
    "too_long": "longer than sequence_length",
    "empty": "with no text or no answer",
    "same_answers": "whose chosen and rejected answers are the same",
    "masked": "marked as not to be learned",
    "also_trained": "that are also trained on",
}


class RowCounts(Record):
    """Of the data's own rows. Training may have several for one, if it was split."""

    rows_read: int
    rows_kept: int
    dropped: dict[str, int]
    """By the keys of DROP_REASONS."""

    def __str__(self) -> str:
        reasons = [f"{count:,} {DROP_REASONS[key]}" for key, count in self.dropped.items()]
        dropped = f"; dropped {', '.join(reasons)}" if reasons else ""
        return f"{self.rows_kept:,} of {self.rows_read:,} rows kept{dropped}"


class DataReport(RowCounts):
    """data.json: what became of the run's data."""

    held_out: RowCounts | None = None
    """Of `eval_data`."""
    notes: tuple[str, ...] = ()

    def lines(self) -> list[str]:
        held_out = [f"Held out: {self.held_out}."] if self.held_out else []
        return [f"Data: {self}.", *held_out, *(f"  {note}" for note in self.notes)]


class Result(Record):
    """result.json, which exists once a submission has ended."""

    status: Literal["succeeded", "failed", "stopped"]
    error: str | None = None
    export: str = MODEL_FOLDER
    """The folder to load: the adapter's, if the model was not merged."""
    exported_step: int | None = None
    """The last step, or with `keep_best` the best."""
    stepped_down: tuple[str, ...] = ()
    """Each time that it ran out of memory, and the setting with which it went on."""
    data: DataReport | None = None
    time: float | None = None
    """When it ended."""

"""What a submission leaves behind: memory.json and result.json."""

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


class Result(Record):
    """result.json, which exists once a submission has ended."""

    status: Literal["succeeded", "failed", "stopped"]
    error: str | None = None
    export: str = MODEL_FOLDER
    """The folder to load: the adapter's, if the model was not merged."""
    stepped_down: tuple[str, ...] = ()
    """Each time that it ran out of memory, and the setting with which it went on."""

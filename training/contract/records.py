"""The parts of which a job's run.json is made."""

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

ModelKind = Literal["hub", "folder", "config"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class ModelSource(Record):
    name: str
    """As the lab file has it."""
    kind: ModelKind
    revision: str | None = None


class WorkerGroup(Record):
    """Ray worker pods of one size."""

    pods: int
    ranks_per_pod: int
    nodes: tuple[str, ...] = ()
    """Where they must run. Empty means anywhere."""


class Pods(Record):
    groups: tuple[WorkerGroup, ...]
    rank_cpu_millis: int
    rank_memory_bytes: int

    @property
    def rank_threads(self) -> int:
        return max(1, self.rank_cpu_millis // 1000)


class Peaks(Record):
    """The most that one rank is expected to hold."""

    gpu_allocated_bytes: int | None
    """None on a CPU."""
    host_bytes: int


class Fallback(Record):
    """A setting that takes less memory, trains on the same rows, and can resume the checkpoints."""

    label: str
    ds_config: dict[str, Any]
    gradient_checkpointing: bool
    checkpointed_layers: int | None
    predicted: Peaks


class Combination(Record):
    """One run of a sweep."""

    of: str
    """The run that has the `sweep`."""
    values: dict[str, Any]

    def __str__(self) -> str:
        shown = {key: v if isinstance(v, str) else json.dumps(v) for key, v in self.values.items()}
        return ", ".join(f"{key}: {value}" for key, value in shown.items())


class ChatTemplate(Record):
    text: str
    tokens: tuple[str, ...] = ()
    """The control tokens that it writes, where those are known."""


class Submission(Record):
    """One attempt at a run. Paths are as the entrypoint sees them."""

    id: str
    folder: str
    data_path: str | tuple[str, ...]
    """One for each entry, if `data` is a list."""
    model_path: str | None
    """Where the model is, or where a hub model is to be put. None: Hugging Face's own cache."""
    eval_data_path: str | None = None
    chat_template: ChatTemplate | None = None
    """What the run's key named, as it was at submission. None also for `chatml`."""
    cache_folder: str | None = None
    """For tokenised data, which submissions share. None: the submission's own folder."""
    resumes: str | None = None
    """The folder of the submission that this one continues."""
    resumes_step: int | None = None
    """Its checkpoint to take, if not the newest."""
    adapter_path: str | None = None
    """Where `lora.adapter` is."""
    trial: bool = False
    """Only to be timed: it saves no checkpoint, evaluates nothing and exports no model."""
    user: str = "admin"
    script_path: str | None = None
    code_path: str | None = None
    """The script's working folder."""

    @property
    def data_paths(self) -> tuple[str, ...]:
        return (self.data_path,) if isinstance(self.data_path, str) else self.data_path

"""The run contract: the two files that tell the entrypoint everything. Needs no torch."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from zerolab.training.contract.folder import ADAPTER_FOLDER, MODEL_FOLDER, OUTPUT_FOLDER
from zerolab.training.errors import RunError

FORMAT_VERSION = 1
MOUNT_PATH = "/opt/deepspeed-config"
# A worker pod's NVMe disk. Each submission swaps to a folder of its own in there.
SCRATCH_PATH = "/scratch"

SERVE_PORT = 8000
PAGE_TOKENS = 32
"""A server's cache is handed out in pages."""
STEP_TOKENS = 256
"""The most tokens of prompts that a server reads in one step."""

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
DATA_SUFFIXES = (".txt", ".text", ".md", *JSON_LINES_SUFFIXES, ".csv", ".tsv", ".parquet")

ModelKind = Literal["hub", "folder", "config"]
DataFormat = Literal["text", "completion", "alpaca", "chat"]
Decay = Literal["constant", "linear", "cosine"]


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


class Lora(Record):
    rank: int
    alpha: float
    """An adapter's output is scaled by alpha / rank."""
    dropout: float = 0.0
    target_modules: tuple[str, ...] = ()
    """The last parts of layers' names. Without any, every linear layer but the output head."""
    merge: bool = True
    """Whether the export also has the whole model, with the adapters merged in."""


class Script(Record):
    """A member's own program, which runs in place of the training loop."""

    path: str | None
    """As the run has it. None: the pods only wait, for `zerolab shell`."""
    workdir: str | None = None
    args: tuple[str, ...] = ()
    pip: tuple[str, ...] = ()
    launcher: Literal["ray", "deepspeed"] | None = None


class Serving(Record):
    """A model server, which runs in place of the training loop."""

    name: str = ""
    model_path: str = ""
    adapter_path: str | None = None
    precision: Literal["bf16", "fp16", "fp32"] = "fp32"
    key_digest: str = ""
    host: str = "127.0.0.1"
    port: int = SERVE_PORT
    context: int = 0
    """The most tokens of a prompt and its answer together."""
    cache_tokens: int = 0
    max_batch: int = 16
    max_wait_ms: int = 10
    latency_target_ms: int = 250
    max_queue: int = 64

    @property
    def max_body_bytes(self) -> int:
        return max(2**20, 32 * self.context)

    @staticmethod
    def in_pages(tokens: int) -> int:
        return -(-tokens // PAGE_TOKENS) * PAGE_TOKENS


def key_digest(key: str) -> str:
    """All that is stored of a server's API key, since members can read each other's contracts."""
    return hashlib.sha256(key.encode()).hexdigest()


class Peaks(Record):
    """The most that one rank is expected to hold."""

    gpu_allocated_bytes: int | None
    """None on a CPU."""
    host_bytes: int


class Submission(Record):
    """One attempt at a run. Paths are as the entrypoint sees them."""

    id: str
    folder: str
    data_path: str
    model_path: str | None
    """Where the model is, or where a hub model is to be put. None: Hugging Face's own cache."""
    eval_data_path: str | None = None
    cache_folder: str | None = None
    """For tokenised data, which submissions share. None: the submission's own folder."""
    resumes: str | None = None
    """The folder of the submission that this one continues."""
    trial: bool = False
    """Only to be timed: it saves no checkpoint, evaluates nothing and exports no model."""
    user: str = "admin"
    script_path: str | None = None
    code_path: str | None = None
    """The script's working folder."""


class RunSpec(Record):
    """run.json"""

    format_version: Literal[1] = 1
    name: str
    model: ModelSource
    data: str
    workers: int
    accelerator: Literal["cpu", "gpu", "auto"]
    """`auto` takes GPUs if there is one for each worker."""
    sequence_length: int
    epochs: int
    steps: int | None
    """Decides over `epochs` when set."""
    seed: int
    checkpoint_steps: int
    pods: Pods | None
    lora: Lora | None = None
    gradient_checkpointing: bool = False
    schedule_follows_run: bool = False
    """The scheduler's `total_num_steps` is a placeholder for the run's real number of steps."""
    learning_rate: float | None = None
    """With `weight_decay`, for AdamW when ds_config.json names no optimizer."""
    weight_decay: float = 0.0
    data_format: DataFormat | None = None
    """None: by the first row's keys."""
    data_subset: str | None = None
    data_split: str = "train"
    """With `data_subset`, which part of a data set on the hub."""
    eval_data: str | None = None
    eval_fraction: float = 0.0
    """The share of `data` that is held out, if there is no `eval_data`."""
    eval_steps: int | None = None
    """None: with each `checkpoint_steps`. There is always one before and one after training."""
    packing: bool = True
    fused_kernels: bool = True
    warmup_steps: int = 0
    decay: Decay = "constant"
    """With `warmup_steps`, the learning rate's course when ds_config.json names no scheduler."""
    checkpoint_minutes: float = 30.0
    keep_checkpoints: int = 2
    max_restarts: int = 3
    script: Script | None = None
    serving: Serving | None = None
    priority: Literal["low", "normal", "high"] = "normal"
    time_limit_s: int | None = None
    predicted: Peaks | None = None
    submission: Submission | None = None


@dataclass(frozen=True)
class Contract:
    run: RunSpec
    ds_config: dict[str, Any]

    @property
    def submission(self) -> Submission:
        if self.run.submission is None:
            raise RunError("run.json has no `submission`; start runs with `zerolab train`")
        return self.run.submission

    @property
    def export(self) -> str:
        """The folder in which it leaves its result."""
        if self.run.script:
            return OUTPUT_FOLDER
        return ADAPTER_FOLDER if self.run.lora and not self.run.lora.merge else MODEL_FOLDER

    def with_run(self, **changes: object) -> "Contract":
        return Contract(self.run.model_copy(update=changes), self.ds_config)

    def files(self) -> dict[str, str]:
        return {
            "ds_config.json": json.dumps(self.ds_config, indent=2) + "\n",
            "run.json": self.run.model_dump_json(indent=2) + "\n",
        }

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in self.files().items():
            (folder / name).write_text(text, encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Self:
        run = json.loads((folder / "run.json").read_bytes())
        if (found := run.get("format_version")) != FORMAT_VERSION:
            raise RunError(
                f"run.json has format {found}, and this entrypoint reads {FORMAT_VERSION}; "
                "run `pulumi up` and `zerolab train` with the same release of zerolab"
            )
        return cls(RunSpec(**run), json.loads((folder / "ds_config.json").read_bytes()))

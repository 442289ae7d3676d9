"""The kinds of job. Other code asks a job what it needs, and not which kind it is."""

import shlex
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

from pydantic import ConfigDict, Field

from zerolab.training.contract.data_settings import Data, DataEntry, data_paths
from zerolab.training.contract.evaluation import Comparison
from zerolab.training.contract.folder import (
    ADAPTER_FOLDER,
    MODEL_FOLDER,
    OUTPUT_FOLDER,
    SCORES_FILE,
)
from zerolab.training.contract.records import (
    Combination,
    Fallback,
    ModelSource,
    Peaks,
    Pods,
    Record,
    Submission,
)
from zerolab.training.contract.serving import SERVE_PORT, Serving
from zerolab.training.contract.session import Session
from zerolab.training.contract.settings import Lora, MethodName, TrainSettings

Priority = Literal["low", "normal", "high"]
Launcher = Literal["ray", "deepspeed"]
NO_MODEL = ModelSource(name="", kind="hub")


class Code(Record):
    """A user's own program."""

    path: str
    workdir: str | None = None
    args: tuple[str, ...] = ()
    pip: tuple[str, ...] = ()
    launcher: Launcher | None = None


@dataclass(frozen=True)
class Inputs:
    """What must be where a job can read it, named as the user wrote it."""

    name: str
    """Of the run whose keys name them."""
    model: ModelSource = NO_MODEL
    data: tuple[DataEntry, ...] = ()
    eval_data: DataEntry | None = None
    holds_rows: bool = False
    """Whether zerolab reads the data itself."""
    resumes: bool = False
    """Then the job decides whether the rows are read again."""
    chat_template: str | None = None
    code: Code | None = None
    method: MethodName = "sft"
    """Which decides what a row must have."""
    lora: Lora | None = None
    trackers: tuple[str, ...] = ()

    @property
    def adapter(self) -> str | None:
        return self.lora.adapter if self.lora else None

    @property
    def data_names(self) -> str:
        return ", ".join(
            entry.path + (f" (weight {entry.weight:g})" if entry.weight != 1 else "")
            for entry in self.data
        )


class Job(Record):
    """What every run.json has."""

    format_version: Literal[2] = 2
    name: str
    workers: int
    accelerator: Literal["cpu", "gpu", "auto"]
    """`auto` takes GPUs if there is one for each worker."""
    pods: Pods | None = None
    """None on one computer."""
    priority: Priority = "normal"
    time_limit_s: int | None = None
    max_restarts: int = 3
    """How often it may start again from one checkpoint."""
    predicted: Peaks | None = None
    submission: Submission | None = None
    sweep: Combination | None = None

    has_steps: ClassVar[bool] = False
    """Whether it records steps, and saves checkpoints from which it can resume."""
    needs_ray: ClassVar[bool] = False
    """Others run in one pod, as a plain Job."""
    ports: ClassVar[dict[str, int]] = {}
    """On which the lab's other pods may reach it."""

    keeps_home: ClassVar[bool] = False
    """Whether its home folder is the one on /shared, which lasts."""

    @property
    def own_image(self) -> str | None:
        """One that brings its own Python, in place of the lab's image and environment."""
        return None

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.name)

    def inputs_as_written(self, trial_of: str = "", resumes: bool = False) -> Inputs:
        """With the name of the run that has the keys."""
        name = self.sweep.of if self.sweep else trial_of or self.name
        return replace(self.inputs, name=name, resumes=resumes)

    @property
    def export(self) -> str:
        """The folder in which it leaves its result."""
        return OUTPUT_FOLDER

    @property
    def headline(self) -> dict[str, str]:
        """What sets it apart from the other kinds, for a plan or a report to show."""
        return {}

    def status_once_started(self, ready: bytes | None) -> tuple[str, str] | None:
        """The status and its message, or None where the steps decide them.

        `ready` is the content of its READY_FILE, if it has written one.
        """
        return "running", ""


class Train(Job, TrainSettings):
    """A run of zerolab's loop. It adds what the planner has settled."""

    model_config = ConfigDict(strict=False)

    kind: Literal["train"] = "train"
    model: ModelSource
    data: Data
    sequence_length: int
    epochs: int
    gradient_checkpointing: bool = False
    maps_tensors: bool = False
    """On CPUs: whether large tensors stay off the heap, which is slower and leaves no holes."""
    checkpointed_layers: int | None = None
    """With `gradient_checkpointing`, how many of the first layers. None means all."""
    fallbacks: tuple[Fallback, ...] = ()
    """Ever smaller settings, for when this one runs out of memory."""
    schedule_follows_run: bool = False
    """The scheduler's `total_num_steps` is a placeholder for the run's real number of steps."""
    learning_rate: float | None = None
    """For AdamW, when ds_config.json names no optimizer."""

    has_steps = True
    needs_ray = True

    @property
    def inputs(self) -> Inputs:
        written = [DataEntry(path=self.data)] if isinstance(self.data, str) else self.data
        return Inputs(
            self.name,
            self.model,
            tuple(map(self._with_defaults, written)),
            self._with_defaults(DataEntry(path=self.eval_data)) if self.eval_data else None,
            holds_rows=True,
            chat_template=self.chat_template,
            method=self.method,
            lora=self.lora,
            trackers=tuple(self.report_to),
        )

    def _with_defaults(self, entry: DataEntry) -> DataEntry:
        columns = self.columns if entry.columns is None else entry.columns
        data_format = entry.format or self.data_format
        return entry.model_copy(update={"columns": columns, "format": data_format})

    @property
    def export(self) -> str:
        return ADAPTER_FOLDER if self.lora and not self.lora.merge else MODEL_FOLDER

    @property
    def headline(self) -> dict[str, str]:
        return {"length": f"{self.steps:,} steps" if self.steps else f"{self.epochs} epoch(s)"}

    def status_once_started(self, ready: bytes | None) -> None:
        return None


class Script(Job):
    kind: Literal["script"] = "script"
    code: Code
    model: ModelSource = NO_MODEL
    data: str = ""
    eval_data: str | None = None

    needs_ray = True

    @property
    def inputs(self) -> Inputs:
        data = tuple(DataEntry(path=path) for path in data_paths(self.data))
        evaluated = DataEntry(path=self.eval_data) if self.eval_data else None
        return Inputs(self.name, self.model, data, evaluated, code=self.code)

    @property
    def headline(self) -> dict[str, str]:
        return {"script": shlex.join([self.code.path, *self.code.args])}


class Serve(Job):
    kind: Literal["serve"] = "serve"
    serving: Serving
    model: ModelSource = NO_MODEL
    """One that is no run's export, and is fetched or copied like a run's model."""
    image: str | None = None

    # Prometheus looks for this name.
    ports: ClassVar[dict[str, int]] = {"serve": SERVE_PORT}

    @property
    def own_image(self) -> str | None:
        return self.image

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.name, self.model)

    @property
    def headline(self) -> dict[str, str]:
        return {"serves": self.serving.adapter_path or self.serving.model_path or self.model.name}

    def status_once_started(self, ready: bytes | None) -> tuple[str, str]:
        return ("starting", "loading the model") if ready is None else ("running", "serving")


class Evaluate(Job):
    """Scores a run's export beside the model that it started from."""

    kind: Literal["evaluate"] = "evaluate"
    comparison: Comparison

    @property
    def export(self) -> str:
        return SCORES_FILE

    @property
    def headline(self) -> dict[str, str]:
        return {"evaluates": self.comparison.folder}

    def status_once_started(self, ready: bytes | None) -> tuple[str, str]:
        return "running", "evaluating"


class Shell(Job):
    """Its pod waits for `zerolab shell`, SSH or a notebook's browser to enter it."""

    kind: Literal["shell"] = "shell"
    notebook: bool = False
    idle_s: int | None = None
    """After which it ends. None for one that runs a command, and that nobody enters again."""
    stays: bool = False
    """Whether it outlives an `exit` at its prompt."""

    keeps_home = True

    def status_once_started(self, ready: bytes | None) -> tuple[str, str]:
        if not ready:
            return "starting", "starting JupyterLab" if self.notebook else "opening the shell"
        return "running", Session.model_validate_json(ready).warning


AnyJob = Annotated[Train | Script | Serve | Evaluate | Shell, Field(discriminator="kind")]

"""The keys of a run, in a lab file or a run file. `None` means "derive it".

A key's docstring is its row in docs/reference/, which `make docs` writes.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)
from pydantic_core import PydanticKnownError

from zerolab.lab.fields import (
    Arguments,
    CpuMillis,
    Name,
    Requirements,
    Seconds,
    SizeBytes,
)
from zerolab.lab.problems import BadValueError
from zerolab.lab.sweeps import swept_values
from zerolab.training.contract.data_settings import Data
from zerolab.training.contract.jobs import Launcher, Priority
from zerolab.training.contract.records import Combination
from zerolab.training.contract.settings import TrainSettings
from zerolab.training.contract.values import (
    SEVERAL,
    Count,
    Flag,
    Real,
    Section,
    Text,
    Whole,
    one_of,
)

MAX_WORKERS = 4096
Offload = Literal["none", "optimizer", "all", "nvme"]
Precision = Literal["bf16", "fp16", "fp32"]


def _not_cpu(value: object) -> object:
    if str(value).lower() in ("cpu", "true"):
        raise BadValueError(
            "does not say what goes to RAM", "use optimizer, or all for weights too"
        )
    return value


class Zero(Section):
    stage: Annotated[Whole, Field(le=3)] | None = None
    """0 to 3. Default: chosen."""
    offload: Annotated[Offload, one_of(*get_args(Offload)), BeforeValidator(_not_cpu)] | None = None
    """`optimizer` keeps its state in RAM, `all` the parameters too, and `nvme` both on the nodes'
    `scratch`. The last two imply stage 3. Default: chosen."""
    bucket_size: Annotated[Whole, Field(ge=1000)] | None = None
    """The elements that are reduced or gathered at once. Default: chosen."""


class Run(TrainSettings):
    """Adds the keys that the planner uses or settles."""

    enabled: Flag = True
    """false parks the run: it is neither planned nor published."""
    check_memory: Flag = True
    """false plans a run that does not fit, with the setting that is nearest to fitting, and one
    whose memory cannot be known."""
    script: Text | None = None
    """A Python file to run in place of zerolab's loop. `model` and `data` are then optional."""
    args: Arguments = []
    """A script's arguments. No shell reads them."""
    workdir: Text | None = None
    """The folder that is copied with a script, and in which it runs. Default: the script's own."""
    pip: Requirements = []
    """For a script: requirements, a `requirements.txt` or wheels, installed beside the lab's
    packages for this job alone."""
    launcher: Annotated[Launcher, one_of(*get_args(Launcher))] | None = None
    """`ray` starts a script once, and `deepspeed` for each rank. Default: `ray` if the script
    imports it."""
    priority: Annotated[Priority, one_of(*get_args(Priority))] = "normal"
    """Its place in the queue. A `low` job may use idle GPUs beyond its member's limit, and is
    preempted when others need them."""
    time_limit_s: Seconds | None = Field(default=None, alias="time_limit")
    """From when it leaves the queue. Default: `queue.time_limit`."""
    model: Text = Field(default="", validate_default=True)
    """A hub name, a folder, or a `config.json` (random weights, with the tokenizer beside it)."""
    revision: Text | None = None
    """A hub model's branch, tag or commit. Default: the newest."""
    data: Data = Field(default="", validate_default=True)
    """A file, `owner/name` on the hub, or a list of those."""
    workers: Annotated[Count, Field(le=MAX_WORKERS)] | None = None
    """Ranks. Default: every GPU of the quota; without GPUs, one for each training node."""
    nodes: Annotated[list[Name], SEVERAL] = []
    """Where its workers may run, such as on the larger cards. The defaults of `workers` and
    `precision` follow them. Default: all that train."""
    gpus_per_pod: Count | None = None
    """The size of a worker pod. Default: a pod on each node, which holds its GPUs."""
    cpu_per_worker_millis: CpuMillis | None = Field(default=None, alias="cpu_per_worker")
    """A request, and no limit. Default: its share of the quota."""
    memory_per_worker_bytes: SizeBytes | None = Field(default=None, alias="memory_per_worker")
    """A limit. Default: its share of the quota."""
    global_batch: Count | None = None
    """Rows in a step, or pairs for `dpo` and `orpo`: `workers` x `micro_batch` x accumulation.
    Default: 32, or the nearest that the workers divide."""
    micro_batch: Count | None = None
    """Rows or pairs in one pass of one worker. Default: chosen."""
    sequence_length: Annotated[Count, Field(ge=2)] | None = None
    """The most tokens of a row. See `long_rows`. Default: 2048, or the model's limit if that is
    less."""
    zero: Zero | None = None
    """DeepSpeed's ZeRO setting."""
    deepspeed_config: Text | None = None
    """In place of `zero`, a preset: `zero_stage1`, `zero_stage2`, `zero_stage3`, each also with
    `_offload`, or `zero_stage3_offload_all`. Or the path of your own file: what it sets counts as
    set by the run, and its `"auto"` values follow the run."""
    precision: Annotated[Precision, one_of(*get_args(Precision))] | None = None
    """Of the weights and the passes. Default: `bf16`. With a card older than Ampere, `fp16`, or
    `fp32` for a model that overflows in it. Without GPUs, `fp32`."""
    gradient_checkpointing: Flag | None = None
    """Computes every decoder layer again in the backward pass. Default: chosen, also for only
    half of them."""
    epochs: Count | None = None
    """The run's length, unless `steps` is set. Default: 1."""
    learning_rate: Annotated[Real, Field(gt=0, le=1)] = 2e-5
    """AdamW's. Default: 2e-5, or 1e-6 with preferences. Ten times that with LoRA."""
    gradient_clipping: Real = 1.0
    """The most that the gradients' norm may be."""
    max_restarts: Whole = 3
    """How often a submission starts again by itself from one checkpoint."""
    sweep: Annotated[dict[str, list[Any]], BeforeValidator(swept_values)] = {}
    """Lists of values by their keys, like `{learning_rate: [1e-4, 2e-4], lora.rank: [8, 32]}`. Each
    combination, up to 64, is a run of its own: `NAME-1`, `NAME-2` and so on."""

    _combination: Combination | None = PrivateAttr(None)

    @property
    def combination(self) -> Combination | None:
        """If this is one run of a sweep."""
        return self._combination

    def as_combination(self, of: str, paths: Iterable[str]) -> Self:
        keys = self.model_dump(mode="json", by_alias=True)
        values = {path: functools.reduce(operator.getitem, path.split("."), keys) for path in paths}
        run = self.model_copy()
        run._combination = Combination(of=of, values=values)
        return run

    @field_validator("model", "data", mode="wrap")
    @classmethod
    def _needed_without_a_script(
        cls, value: object, check: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> object:
        if value != "":
            return check(value)
        if info.data.get("script", "one that is not valid") is None:
            raise PydanticKnownError("missing")
        return value

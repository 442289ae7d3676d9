"""The keys of a run that reach the training loop as they were written.

A key that is declared here is read from lab files and run files, stored in run.json, and is there
for the loop as `contract.run.<key>`.
"""

from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field

from zerolab.training.contract.values import (
    SEVERAL,
    Count,
    Flag,
    Real,
    Section,
    Text,
    Whole,
    one_of,
    switch,
)

DataFormat = Literal["text", "completion", "alpaca", "chat"]
Decay = Literal["constant", "linear", "cosine"]


class Lora(Section):
    rank: Annotated[Count, Field(le=4096)] = 16
    alpha: Annotated[Real, Field(gt=0)] | None = None
    """An adapter's output is scaled by alpha / rank."""
    dropout: Annotated[Real, Field(lt=1)] = 0.0
    target_modules: Annotated[list[Text], SEVERAL] = []
    """The last parts of layers' names. Without any, every linear layer but the output head."""
    merge: Flag = True
    """Whether to export the whole model too, with the adapters merged in."""

    @property
    def effective_alpha(self) -> float:
        return self.alpha or 2.0 * self.rank


class TrainSettings(Section):
    data_format: Annotated[DataFormat, one_of(*get_args(DataFormat))] | None = None
    """Default: by the first row's keys."""
    data_subset: Text | None = None
    data_split: Text = "train"
    """With `data_subset`, which part of a data set on the hub."""
    eval_data: Text | None = None
    eval_fraction: Annotated[Real, Field(le=0.5)] = 0.0
    """The share of `data` to hold out, if there is no `eval_data`."""
    eval_steps: Count | None = None
    """Default: with each `checkpoint_steps`. There is always one before and one after training."""
    lora: Annotated[Lora | None, BeforeValidator(switch)] = None
    packing: Flag = True
    """Whether a step's rows are put end to end, in place of being padded."""
    fused_kernels: Flag = True
    steps: Count | None = None
    """Sets the run's length, in place of `epochs`."""
    warmup_steps: Whole = 0
    decay: Annotated[Decay, one_of(*get_args(Decay))] = "constant"
    """How the learning rate falls after the warm-up, unless a DeepSpeed file names a scheduler."""
    weight_decay: Real = 0.0
    seed: Whole = 0
    checkpoint_steps: Count = 500
    checkpoint_minutes: Annotated[Real, Field(gt=0)] = 30.0
    """A checkpoint is also saved when the last one is this old."""
    keep_checkpoints: Count = 2

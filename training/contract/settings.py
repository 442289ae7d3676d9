"""The keys of a run that reach the training loop as they were written.

A key that is declared here is read from lab files and run files, stored in run.json, and is there
for the loop as `contract.run.<key>`. Its docstring is its row in docs/reference/run-keys.md.
"""

from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field

from zerolab.training.contract.data_settings import (
    MAX_SPECIAL_TOKENS,
    ColumnMap,
    Format,
    LongRows,
)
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

MethodName = Literal["sft"]
Decay = Literal["constant", "linear", "cosine"]


class Lora(Section):
    rank: Annotated[Count, Field(le=4096)] = 16
    """Of each adapter."""
    alpha: Annotated[Real, Field(gt=0)] | None = None
    """An adapter's output is scaled by alpha / rank. Default: twice the rank."""
    dropout: Annotated[Real, Field(lt=1)] = 0.0
    """On an adapter's input."""
    target_modules: Annotated[list[Text], SEVERAL] = []
    """The ends of layers' names. Default: every linear layer but the output head."""
    merge: Flag = True
    """Also exports the whole model, with the adapters merged in."""

    @property
    def effective_alpha(self) -> float:
        return self.alpha or 2.0 * self.rank


class TrainSettings(Section):
    method: Annotated[MethodName, one_of(*get_args(MethodName))] = "sft"
    """What is optimised."""
    data_format: Format | None = None
    """How rows are read. Default: by the first row's keys, and as `chat` if those are a prompt and
    an answer and the model has a chat template."""
    columns: ColumnMap = {}
    """zerolab's key to the data's column, like `{prompt: question, completion: answer}`. With
    `null`, the column of that name is not read."""
    long_rows: Annotated[LongRows, one_of(*get_args(LongRows))] | None = None
    """What happens to a row over `sequence_length`. Default: plain text is split, and other rows
    are dropped, up to 5% of them."""
    chat_template: Text | None = None
    """`chatml`, a `.jinja` file, or a model whose template is taken. Default: the model's own."""
    special_tokens: Annotated[list[Text], Field(max_length=MAX_SPECIAL_TOKENS), SEVERAL] = []
    """Added to the tokenizer and the model. Those of `chatml` or of another model's template are
    added without this."""
    data_subset: Text | None = None
    """Of a data set on the hub."""
    data_split: Text = "train"
    """Of a data set on the hub, or some of its rows, like `train[:50000]`."""
    eval_data: Text | None = None
    """Held-out rows: a file, or `owner/name[:split]`."""
    eval_fraction: Annotated[Real, Field(le=0.5)] = 0.0
    """In place of `eval_data`, the share of `data` to hold out, up to 0.5."""
    eval_steps: Count | None = None
    """How often the held-out loss is taken, besides before and after training. Default:
    `checkpoint_steps`."""
    lora: Annotated[Lora | None, BeforeValidator(switch)] = None
    """Trains adapters. `true` takes their defaults. Default: full tuning."""
    packing: Flag = True
    """Puts a step's rows end to end, in place of padding them. The rows stay the same."""
    fused_kernels: Flag = True
    """Uses Liger, varlen attention and DeepSpeed's CPU Adam where they pass their checks."""
    steps: Count | None = None
    """The run's length, in place of `epochs`."""
    warmup_steps: Whole = 0
    """The learning rate rises from 0 over these."""
    decay: Annotated[Decay, one_of(*get_args(Decay))] = "constant"
    """How the learning rate falls to 0 after the warm-up."""
    weight_decay: Real = 0.0
    """AdamW's."""
    seed: Whole = 0
    """Decides which rows make up each step. How the batch is split does not."""
    checkpoint_steps: Count = 500
    """A checkpoint is saved every so many steps."""
    checkpoint_minutes: Annotated[Real, Field(gt=0)] = 30.0
    """A checkpoint is also saved when the last one is this old."""
    keep_checkpoints: Count = 2
    """How many of the newest stay."""

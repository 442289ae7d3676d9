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
from zerolab.training.contract.trackers import Trackers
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
from zerolab.training.errors import BadValueError

MethodName = Literal["sft", "dpo", "kto", "orpo"]
Decay = Literal["constant", "linear", "cosine"]
Quantization = Literal["nf4"]
OptimizerName = Literal["adamw", "adamw_8bit"]

ROWS_PER_EXAMPLE: dict[MethodName, int] = {"sft": 1, "dpo": 2, "kto": 1, "orpo": 2}
"""A pair's two rows go through the model in one pass."""
_USUAL_PATIENCE = 3


def _patience(value: object) -> object:
    return _USUAL_PATIENCE if (turned := switch(value)) == {} else turned


def _own_method(value: object) -> object:
    """These look like a misspelling of one of ours, and are not."""
    if (word := str(value).strip().lower()) in ("lora", "qlora"):
        fix = "remove it, and set `lora: true`, for QLoRA with `quantization: nf4`"
        raise BadValueError(f"names the loss, and {word} goes with any", fix)
    if word in ("grpo", "ppo", "ipo", "cpo", "simpo", "rloo"):
        raise BadValueError(f"zerolab has no {word}", "use sft, dpo, kto or orpo, or a `script`")
    return value


def _unless_off(value: object) -> object:
    return None if str(value).strip().lower() in ("none", "false", "off") else value


class Lora(Section):
    rank: Annotated[Count, Field(le=4096)] = 16
    """Of each adapter."""
    alpha: Annotated[Real, Field(gt=0)] | None = None
    """An adapter's output is scaled by alpha / rank. Default: twice the rank."""
    rslora: Flag = False
    """Scales by alpha / sqrt(rank) instead, which suits high ranks."""
    dora: Flag = False
    """DoRA: also trains a magnitude for each output. Slower, and takes more memory."""
    adapter: Text | None = None
    """A PEFT adapter's folder, to go on training it. Its rank, alpha and layers are taken."""
    dropout: Annotated[Real, Field(lt=1)] = 0.0
    """On an adapter's input."""
    target_modules: Annotated[list[Text], SEVERAL] = []
    """The ends of layers' names. Default: every linear layer but the output head."""
    merge: Flag = True
    """Also exports the whole model, with the adapters merged in."""

    @property
    def effective_alpha(self) -> float:
        return self.alpha or 2.0 * self.rank

    @property
    def summary(self) -> str:
        kinds = ", DoRA" * self.dora + ", rsLoRA" * self.rslora
        return f"rank {self.rank}, alpha {self.effective_alpha:g}{kinds}"


class TrainSettings(Section):
    method: Annotated[MethodName, one_of(*get_args(MethodName)), BeforeValidator(_own_method)] = (
        "sft"
    )
    """Supervised fine-tuning, or one of three ways to learn from preferences."""
    beta: Annotated[Real, Field(gt=0, le=100)] = 0.1
    """For `dpo` and `kto`, how closely the model is held to the one that it started from. For
    `orpo`, the weight of the odds ratio."""
    undesirable_weight: Annotated[Real, Field(gt=0, le=1000)] = 1.0
    """For `kto`: what an undesirable answer counts, where a desirable one counts 1."""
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
    """How often the held-out loss is taken, besides before and after training. Default: a tenth
    of the run, or `checkpoint_steps` if that is less."""
    keep_best: Flag = False
    """Keeps the checkpoint with the lowest held-out loss, and exports that one. Default: on with
    `early_stopping`."""
    early_stopping: Annotated[Count | None, BeforeValidator(_patience)] = None
    """Ends the run after so many evaluations without a lower held-out loss. `true` is 3."""
    lora: Annotated[Lora | None, BeforeValidator(switch)] = None
    """Trains adapters. `true` takes their defaults. Default: full tuning."""
    quantization: Annotated[
        Annotated[Quantization, one_of(*get_args(Quantization))] | None,
        BeforeValidator(_unless_off),
    ] = None
    """QLoRA: the frozen base's linear layers in 4 bits. Needs `lora`. Default: only for a model
    that is published in 4 bits."""
    optimizer: Annotated[OptimizerName, one_of(*get_args(OptimizerName))] = "adamw"
    """With 8 bits, AdamW's two averages take 2 bytes for each parameter, and not 8."""
    packing: Flag = True
    """Puts a step's rows end to end, in place of padding them. The rows stay the same."""
    fused_kernels: Flag = True
    """Uses Liger, varlen attention, fused LoRA and CPU Adam where they pass their checks."""
    steps: Count | None = None
    """The run's length, in place of `epochs`."""
    warmup_steps: Whole = 0
    """The learning rate rises from 0 over these. Default: by `warmup_ratio`."""
    warmup_ratio: Annotated[Real, Field(le=0.5)] | None = None
    """In place of `warmup_steps`, the warm-up's share of the run, to the nearest step. Default:
    0.05."""
    decay: Annotated[Decay, one_of(*get_args(Decay))] = "cosine"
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
    report_to: Trackers = []
    """Where metrics are also sent: `wandb`, `mlflow`, or an MLflow server's address."""

    def warmup_of(self, steps: int) -> int:
        return self.warmup_steps or int((self.warmup_ratio or 0) * steps + 0.5)

"""The values of the keys that say what a run's data is."""

from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from zerolab.training.contract.values import Real, Section, Text, one_of
from zerolab.training.errors import BadValueError, suggest

DataFormat = Literal["text", "completion", "alpaca", "chat"]
LongRows = Literal["drop", "cut", "split"]

CHATML = "chatml"
MAX_DATA_ENTRIES = 100
MAX_SPECIAL_TOKENS = 10_000

FLAG_KEYS = ("label", "train", "weight", "loss_weight")
"""They say whether a row or a turn is learned."""
ROW_KEYS = (
    *("text", "messages", "conversations", "prompt", "completion", "instruction", "output"),
    *("input", "context", "system", "history", "tools", "reasoning", "chosen", "rejected"),
    *FLAG_KEYS,
)


def _known_keys(columns: dict[str, str | None]) -> dict[str, str | None]:
    for key, theirs in columns.items():
        if key not in ROW_KEYS and theirs is not None:
            fix = suggest(key, ROW_KEYS)
            if theirs in ROW_KEYS:
                fix = f"zerolab's key comes first: {{{theirs}: {key}}}"
            raise BadValueError(f"{key} is not a key of zerolab's rows", fix)
    return columns


ColumnMap = Annotated[dict[str, Text | None], AfterValidator(_known_keys)]
Format = Annotated[DataFormat, one_of(*get_args(DataFormat))]


class DataEntry(Section):
    path: Text
    """In a list: a file, or `owner/name[:split]`. A path may also stand alone."""
    weight: Annotated[Real, Field(gt=0, le=1000)] = 1.0
    """How often an epoch has each of its rows. With 0.5 it has half of them, and the next epoch
    the other half."""
    columns: ColumnMap | None = None
    """For this entry. Default: the run's `columns`."""
    format: Format | None = None
    """For this entry. Default: the run's `data_format`."""
    subset: Text | None = None
    """For this entry. Default: the run's `data_subset`."""


def _as_entry(value: object) -> object:
    return {"path": value} if isinstance(value, str) else value


_ONE: TypeAdapter[str] = TypeAdapter(Text)
_SEVERAL: TypeAdapter[list[DataEntry]] = TypeAdapter(
    Annotated[
        list[Annotated[DataEntry, BeforeValidator(_as_entry)]], Field(max_length=MAX_DATA_ENTRIES)
    ]
)


def _one_or_several(value: Any) -> str | list[DataEntry]:
    """As a plain union, each fault would be reported once for each member."""
    if value == []:
        raise BadValueError("is an empty list", "name a file, or a data set on the hub")
    if isinstance(value, dict):
        raise BadValueError("is a set of keys", "write it as a list: [{path: ..., weight: ...}]")
    if isinstance(value, list):
        return _SEVERAL.validate_python(value)
    return _ONE.validate_python(value, strict=True) if value != "" else ""


Data = Annotated[str | list[DataEntry], BeforeValidator(_one_or_several)]


def data_paths(data: str | list[DataEntry]) -> list[str]:
    """As they were written."""
    if isinstance(data, str):
        return [data] if data else []
    return [entry.path for entry in data]

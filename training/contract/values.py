"""The plain kinds of value in a setting. Each takes the spellings that can mean only one thing."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from zerolab.training.errors import BadValueError, suggest


def _number(value: object) -> object:
    # `pulumi config set` stores a fraction as text, and Pulumi does not tell 1e3 from 1000.
    if isinstance(value, str) and re.fullmatch(
        r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?", value.strip()
    ):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _flag(value: object) -> object:
    words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    return words.get(value.lower(), value) if isinstance(value, str) else value


def _text(value: str) -> str:
    value = value.strip()
    if not value:
        raise BadValueError("is empty", "give it a value, or remove the key")
    if re.search(r"[\x00-\x1f]", value):
        raise BadValueError(f"{value!r} holds a control character", "write it on one line")
    if value[0] in "\u201c\u201d\u2018\u2019":
        raise BadValueError(f"{value} has typographic quotes", 'use plain quotes (") or none')
    return value


def _several(value: object) -> object:
    """One value, or several with commas or spaces between them, in place of a list."""
    return value.replace(",", " ").split() if isinstance(value, str) else value


def one_of(*choices: str) -> BeforeValidator:
    def choose(value: object) -> str:
        word = str(value).strip().lower()
        for choice in choices:
            if word.replace("_", "-") == choice.replace("_", "-"):
                return choice
        raise BadValueError(f"{value!r} is not one of its values", suggest(word, choices))

    return BeforeValidator(choose)


def switch(value: object) -> object:
    """For a section: true turns it on with its defaults, and false leaves it out."""
    flag = _flag(value)
    return ({} if flag else None) if isinstance(flag, bool) else value


Text = Annotated[str, AfterValidator(_text)]
Flag = Annotated[bool, BeforeValidator(_flag)]
Whole = Annotated[int, Field(ge=0, le=2**32 - 1), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(_number)]
Real = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
SEVERAL = BeforeValidator(_several)


class Section(BaseModel):
    """Keys that users write. One with no value has its default."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        if data is None:
            return {}
        if not isinstance(data, dict):
            return data
        known = {field.alias or name for name, field in cls.model_fields.items()}
        return {k: v for k, v in data.items() if v is not None or k not in known}

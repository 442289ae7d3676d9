"""The kinds of value that a DeepSpeed key takes."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

from zerolab.lab.problems import BadValueError, either, suggest
from zerolab.plan.deepspeed.draft import shown

LARGEST = 2**63 - 1


@dataclass(frozen=True)
class Kind:
    default: Any = None
    """DeepSpeed's own. None where leaving the key out is the only way to say it."""

    def read(self, value: Any) -> Any:
        """The value as DeepSpeed wants it, or a BadValueError."""
        return value


class Flag(Kind):
    def read(self, value: Any) -> bool:
        word = str(value).lower()
        if word not in ("true", "false", "1", "0"):
            raise BadValueError(
                f"{shown(value)} is not true or false", 'write true, false or "auto"'
            )
        return word in ("true", "1")


@dataclass(frozen=True)
class Real(Kind):
    least: float = 0
    most: float = LARGEST
    exclusive: bool = False

    def read(self, value: Any) -> float:
        number = value
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                number = float(value)
        if type(number) not in (int, float) or (type(number) is float and math.isnan(number)):
            raise BadValueError(
                f"{shown(value)} is not a number", "write it like 16, 0.5 or 5e8, with no unit"
            )
        at_end = self.exclusive and number in (self.least, self.most)
        if at_end or not self.least <= number <= self.most:
            ends = "more than {} and less than {}" if self.exclusive else "from {} to {}"
            most = "9e18" if self.most == LARGEST else self.most
            raise BadValueError(
                f"{shown(value)} is out of range", f"use a number {ends.format(self.least, most)}"
            )
        return self._exact(number)

    def _exact(self, number: float) -> float:
        return float(number)


class Beta(Real):
    """The weight of the past in a running average. At 1, nothing new would ever count."""

    def read(self, value: Any) -> float:
        if (number := Real(most=1).read(value)) == 1:
            raise BadValueError("1 is out of range", "use a number from 0 to below 1, like 0.999")
        return number


class Whole(Real):
    def _exact(self, number: float) -> int:
        if number != int(number):
            raise BadValueError(
                f"{number} is not a whole number", f"use {int(number)} or {int(number) + 1}"
            )
        return int(number)


class Size(Real):
    """A count of elements. DeepSpeed took a fraction until 0.15, so files have 0.9 x hidden^2."""

    def _exact(self, number: float) -> int:
        return int(number)


class Text(Kind):
    def read(self, value: Any) -> str:
        if not isinstance(value, str):
            raise BadValueError(f"{shown(value)} is not text", 'write it in "quotes"')
        return value


@dataclass(frozen=True)
class Choice(Kind):
    choices: tuple[str | int, ...] = ()

    def read(self, value: Any) -> str | int:
        word = str(int(value) if isinstance(value, float) and value.is_integer() else value)
        for choice in self.choices:
            if word.lower() == str(choice).lower():
                return choice
        raise BadValueError(
            f"{shown(value)} is not {either(self.choices)}", suggest(word, map(str, self.choices))
        )


@dataclass(frozen=True)
class Several(Kind):
    item: Kind = field(default_factory=Text)
    count: int | None = None

    def read(self, value: Any) -> list[Any]:
        if isinstance(value, str) and not self.count:
            value = [value]
        if not isinstance(value, list) or len(value) != (self.count or len(value)):
            wanted = f"a list of {self.count}" if self.count else "a list"
            raise BadValueError(f"{shown(value)} is not {wanted}", f"write {wanted} in [brackets]")
        return [self.item.read(item) for item in value]


@dataclass(frozen=True)
class Unquoted(Kind):
    """A number that DeepSpeed hands on to torch as it is written."""

    number: Kind = field(default_factory=Real)

    def read(self, value: Any) -> Any:
        read = self.number.read(value)
        if isinstance(value, str):
            raise BadValueError(f"{shown(value)} is text", f"write {read}, without quotes")
        return read


@dataclass(frozen=True)
class Block:
    keys: dict[str, "Kind | Block"]
    strict: bool = True
    """Whether DeepSpeed stops at a key that it does not know. Otherwise it says nothing."""
    partial: bool = False
    """Whether there are more keys than these, which are passed on as they stand."""

"""What a node script's `check` printed, through the functions of findings.sh."""

from dataclasses import dataclass, fields
from typing import Literal, cast

Kind = Literal["changed", "by-hand", "due", "warning", "unsure"]


@dataclass(frozen=True)
class StepFinding:
    kind: Kind
    field: str
    expected: str
    actual: str
    command: str = ""
    machine: str = ""
    """Where the command is to be run. Empty for the control plane."""

    @property
    def needs_apply(self) -> bool:
        return self.kind in ("changed", "due")


def read_findings(printed: str) -> list[StepFinding]:
    # Before the first value stands whatever the user's login shell printed.
    values, width = printed.split("\0")[1:], len(fields(StepFinding))
    return [
        StepFinding(cast(Kind, values[start]), *values[start + 1 : start + width])
        for start in range(0, len(values), width)
    ]

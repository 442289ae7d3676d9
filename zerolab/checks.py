"""What `doctor` and `verify` report."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from zerolab.errors import UnreachableError, ZerolabError

Status = Literal["ok", "warning", "skipped", "failed", "unknown"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    message: str
    fix: str = ""

    @staticmethod
    def of_error(name: str, error: ZerolabError) -> "Check":
        status: Status = "unknown" if isinstance(error, UnreachableError) else "failed"
        return Check(name, status, error.message, error.fix)


def exit_code(checks: Iterable[Check]) -> int:
    statuses = {check.status for check in checks}
    return 1 if "failed" in statuses else 3 if "unknown" in statuses else 0

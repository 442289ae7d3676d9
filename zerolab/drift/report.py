"""What a check of one stack has found."""

from dataclasses import dataclass, field
from typing import Literal

from zerolab.errors import ZerolabError

Status = Literal["clean", "drifted", "unknown"]
EXIT_CODES: dict[Status, int] = {"clean": 0, "drifted": 1, "unknown": 3}

HERE = "this computer"
FULL_PERCENT = 90


@dataclass(frozen=True)
class Command:
    where: str
    """A machine of the lab or a Proxmox host, on which root runs it, or `HERE`."""
    command: str


@dataclass(frozen=True)
class Change:
    resource: str
    field: str
    expected: str | None
    actual: str | None
    """Like `expected`, None for what is not there."""
    commands: tuple[Command, ...] = ()
    """What must be run before `pulumi up --refresh`, which cannot undo this change."""
    caution: str = ""
    """What the repair costs, such as a reboot."""


@dataclass(frozen=True)
class Unknown:
    resource: str
    message: str
    fix: str = ""

    @staticmethod
    def of_error(resource: str, error: Exception) -> "Unknown":
        if isinstance(error, ZerolabError):
            return Unknown(resource, error.message, error.fix)
        return Unknown(resource, f"the check failed: {type(error).__name__}: {error}")


@dataclass(frozen=True)
class Step:
    resource: str
    action: str


@dataclass
class Report:
    changes: list[Change] = field(default_factory=list)
    warnings: list[Change] = field(default_factory=list)
    unknown: list[Unknown] = field(default_factory=list)
    ignored: list[Change] = field(default_factory=list)
    undeployed: list[Change] = field(default_factory=list)
    """Where the file, as `actual`, differs from the one that was deployed."""
    steps: list[Step] | None = None
    """What Pulumi would do. None if it was not asked, or failed."""
    cautions: list[str] = field(default_factory=list)
    kubernetes: str | None = None
    """The version that was deployed."""

    @property
    def status(self) -> Status:
        return "unknown" if self.unknown else "drifted" if self.changes else "clean"

    @property
    def commands(self) -> list[Command]:
        return list(dict.fromkeys(c for change in self.changes for c in change.commands))

    def add(self, other: "Report") -> None:
        self.changes += other.changes
        self.warnings += other.warnings
        self.unknown += other.unknown

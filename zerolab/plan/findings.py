"""What planning has to say besides its numbers."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from zerolab.lab.problems import Problem


@dataclass
class Findings:
    problems: list[Problem] = field(default_factory=list)
    blockers: list[Problem] = field(default_factory=list)
    """These stop `pulumi up`, but neither `zerolab plan` nor `zerolab train --here`."""
    notes: list[str] = field(default_factory=list)
    growth: dict[str, str] = field(default_factory=dict)
    """The lab's keys that must grow for a run's smallest pods to have room."""

    def problem(self, path: str, message: str, fix: str) -> None:
        self.problems.append(Problem(path, message, fix))

    def no_repeats(self, claims: Iterable[tuple[str, str]]) -> None:
        """Each claim is a key's path, and something that only one key may have."""
        owners: dict[str, str] = {}
        for path, what in claims:
            if what in owners:
                clash = "is listed twice" if owners[what] == path else f"is taken by {owners[what]}"
                self.problem(path, f"{what} {clash}", "use another")
            owners.setdefault(what, path)

    def blocker(self, path: str, message: str, fix: str) -> None:
        self.blockers.append(Problem(path, message, fix))

"""What planning has to say besides its numbers."""

from dataclasses import dataclass, field

from zerolab.lab.problems import Problem


@dataclass
class Findings:
    problems: list[Problem] = field(default_factory=list)
    blockers: list[Problem] = field(default_factory=list)
    """These stop `pulumi up`, but neither `zerolab plan` nor `zerolab train --here`."""
    notes: list[str] = field(default_factory=list)

    def problem(self, path: str, message: str, fix: str) -> None:
        self.problems.append(Problem(path, message, fix))

    def blocker(self, path: str, message: str, fix: str) -> None:
        self.blockers.append(Problem(path, message, fix))

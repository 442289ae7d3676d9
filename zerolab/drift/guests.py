"""The machines, through the same `check` of each step that `pulumi up --refresh` acts on."""

import time
from collections import defaultdict

from zerolab.components.node_step import check_step
from zerolab.components.remote.step_findings import StepFinding
from zerolab.drift.report import Change, Command, Report, Unknown
from zerolab.drift.state import Deployed, Properties
from zerolab.drift.texts import leaves
from zerolab.errors import UnreachableError

_CAUTIONS = {
    "GPUs": "{node} may be rebooted, to load its driver. A card that is broken stays so",
    "driver package": "{node} will be rebooted, for its driver",
    "driver version": "{node} may be rebooted. Within the lab's nvidia.driver, this driver is kept",
    "containerd version": "this containerd is kept on {node}, and counts as deployed from then on",
    "kubelet version": "{node} will be drained, for its kubelet",
    "/etc/kubernetes/kubelet.conf": "{node} will join the cluster anew",
}


class Guests:
    def __init__(self, deployed: Deployed) -> None:
        self._control_plane = deployed.control_plane or ""
        self._names: dict[str, str] = {}
        self._silent: set[str] = set()
        self.last_answer = 0.0
        """When any machine last finished a step's check, by the monotonic clock."""
        self.steps: dict[tuple[str, str], list[Properties]] = defaultdict(list)
        """By the machine on which they run, and the node that they are about."""
        for step in deployed.outputs("NodeStep"):
            # The state has each machine's own first step before any other that runs on it.
            machine = self._names.setdefault(step["address"], step["values"]["NODE"])
            self.steps[machine, step["values"]["NODE"]].append(step)

    def check(self, machine: str, node: str, report: Report) -> None:
        for step in self.steps[machine, node]:
            if machine in self._silent:
                return
            try:
                findings = check_step(step)
            except UnreachableError:
                self._silent.add(machine)
                raise
            self.last_answer = time.monotonic()
            for finding in findings:
                self._note(machine, step["values"]["NODE"], finding, report)
                if finding.field == "the machine":
                    return  # it is booting, and all else would be a false alarm

    def _note(self, machine: str, node: str, finding: StepFinding, report: Report) -> None:
        if finding.kind == "unsure":
            message = f"{finding.field} {finding.actual}"
            report.unknown.append(Unknown(f"machine/{machine}", message, "check again later"))
            return
        by_hand = (Command(finding.machine or self._control_plane, finding.command),)
        caution = _CAUTIONS.get(finding.field, "").format(node=node)
        if finding.command and finding.field.startswith(("SSH key of", "account")):
            caution = f"do not take away the key or the account by which you reach {node}"
        found = report.changes if finding.kind in ("changed", "by-hand") else report.warnings
        found += [
            Change(f"machine/{node}", *difference, by_hand if finding.command else (), caution)
            for difference in leaves(
                finding.field, finding.expected or None, finding.actual or None
            )
        ]

"""From a lab to a plan. Sizes flow one way: machines, then the quota, then runs."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass

from zerolab.lab.models import Model
from zerolab.lab.schema import Lab, Precision
from zerolab.plan.findings import Findings
from zerolab.plan.nodes import NodePlan, machine_source, plan_nodes
from zerolab.plan.quota import plan_quota
from zerolab.plan.resources import FILES, Resources
from zerolab.plan.runs import Hardware, RunPlan, plan_run
from zerolab.plan.runtime import Runtime, plan_runtime
from zerolab.plan.storage import StoragePlan, plan_storage

MEMORY_NOTE = "GPU and host memory were not checked against the models."


@dataclass(frozen=True)
class Plan:
    """Means something only if `findings` has no problems."""

    lab: Lab
    source: str
    """The key from which the machines come."""
    nodes: dict[str, NodePlan]
    quota: Resources | None
    storage: StoragePlan
    precision: Precision
    runs: dict[str, RunPlan]
    runtime: Runtime
    findings: Findings

    @property
    def planned(self) -> Resources:
        """The most that the quota counts while any one run trains."""
        totals = [astuple(run.total) for run in self.runs.values() if run.total]
        return FILES + Resources(*map(max, zip(*totals, strict=True)))


def plan_lab(lab: Lab, models: Mapping[str, Model]) -> Plan:
    findings = Findings()
    source = machine_source(lab, findings)
    nodes = plan_nodes(lab, source, findings)
    storage = plan_storage(lab.storage, nodes, source, findings)
    quota = plan_quota(lab.quota, nodes, findings)

    gpus = quota.gpus if quota else lab.quota.gpus or 0
    takers = [node for node in nodes.values() if (node.room.gpus if gpus else node.training)]
    # Pods are not fitted inside machines or a quota that are wrong: it would only repeat that.
    hardware = Hardware(takers, gpus, None if findings.problems else quota, lab.quota)
    runs = {
        name: planned
        for name, run in lab.runs.items()
        if (planned := plan_run(name, run, models[name], hardware, findings))
    }

    if source == "proxmox":
        findings.blocker(
            "proxmox",
            "this release plans Proxmox VMs, but does not create them",
            "create the VMs with the planned sizes, and put `ssh:` in place of `proxmox:`",
        )
    if source == "sandbox" and lab.image:
        findings.blocker("image", "the sandbox has no way out, so it cannot pull one", "remove it")
    if source == "ssh" and gpus:
        findings.notes.append(
            "zerolab does not install NVIDIA's driver, container toolkit or device plugin; "
            "runs need them on the GPU nodes."
        )
    if lab.runs:
        findings.notes.append(MEMORY_NOTE)
    runtime = plan_runtime(lab.image)
    return Plan(lab, source, nodes, quota, storage, hardware.precision[0], runs, runtime, findings)

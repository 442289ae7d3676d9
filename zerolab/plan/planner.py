"""From a lab to a plan. Sizes flow one way: machines, then the quota, then runs."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass

from zerolab import versions
from zerolab.lab.models import Model
from zerolab.lab.schema import Lab, Precision
from zerolab.plan.findings import Findings
from zerolab.plan.gpus import plan_driver
from zerolab.plan.network import NetworkPlan, plan_network
from zerolab.plan.nodes import NodePlan, machine_source, plan_nodes
from zerolab.plan.quota import plan_quota
from zerolab.plan.resources import FILES, Resources
from zerolab.plan.runs import Hardware, RunPlan, plan_run
from zerolab.plan.runtime import Runtime, plan_runtime
from zerolab.plan.storage import StoragePlan, plan_storage
from zerolab.plan.vms import VmPlan, plan_vms

MEMORY_NOTE = "The models' memory was not checked: a run may need more than its pods have."


@dataclass(frozen=True)
class Plan:
    """Means something only if `findings` has no problems."""

    lab: Lab
    source: str
    """The key from which the machines come."""
    nodes: dict[str, NodePlan]
    vms: dict[str, VmPlan]
    """In the order in which they are created."""
    network: NetworkPlan
    driver: str
    """NVIDIA's: a branch, or one version."""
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


def plan_lab(lab: Lab, models: Mapping[str, Model], private_ca: str = "") -> Plan:
    """`private_ca` is what `network.ca_file` holds."""
    findings = Findings()
    source = machine_source(lab, findings)
    nodes = plan_nodes(lab, source, findings)
    storage = plan_storage(lab.storage, nodes, source, findings)
    quota = plan_quota(lab.quota, nodes, findings)
    _check_kubernetes(lab, findings)
    network = plan_network(lab, source, nodes, private_ca, findings)
    vms = plan_vms(lab, nodes, storage, findings) if source == "proxmox" else {}
    driver = plan_driver(lab, source, nodes, findings)

    gpus = quota.gpus if quota else lab.quota.gpus or 0
    takers = [node for node in nodes.values() if (node.room.gpus if gpus else node.training)]
    # Pods are not fitted inside machines or a quota that are wrong: it would only repeat that.
    hardware = Hardware(takers, gpus, None if findings.problems else quota, lab.quota)
    runs = {
        name: planned
        for name, run in lab.runs.items()
        if (planned := plan_run(name, run, models[name], hardware, findings))
    }

    if source == "sandbox" and lab.image:
        findings.blocker("image", "the sandbox has no way out, so it cannot pull one", "remove it")
    if lab.runs:
        findings.notes.append(MEMORY_NOTE)
    return Plan(
        lab=lab,
        source=source,
        nodes=nodes,
        vms=vms,
        network=network,
        driver=driver,
        quota=quota,
        storage=storage,
        precision=hardware.precision[0],
        runs=runs,
        runtime=plan_runtime(lab, network),
        findings=findings,
    )


def _check_kubernetes(lab: Lab, findings: Findings) -> None:
    asked = (lab.kubernetes or versions.KUBERNETES).removeprefix("v")
    if not f"{versions.KUBERNETES}.".startswith(f"{asked}."):
        findings.problem(
            "kubernetes",
            f"this release deploys {versions.KUBERNETES}, and cannot move a cluster to {asked}",
            "remove it",
        )

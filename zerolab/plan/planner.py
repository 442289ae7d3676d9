"""From a lab to a plan. Sizes flow one way: machines, then the quota, then runs."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, replace
from functools import partial

from zerolab.lab.problems import Problem, RunPath
from zerolab.lab.run_schema import Precision
from zerolab.lab.schema import Lab
from zerolab.models.model import Model
from zerolab.plan.cluster.gpus import plan_driver
from zerolab.plan.cluster.hardware import Hardware, plan_hardware
from zerolab.plan.cluster.kubernetes import KubernetesPlan, plan_kubernetes
from zerolab.plan.cluster.network import NetworkPlan, plan_network
from zerolab.plan.cluster.nodes import NodePlan
from zerolab.plan.cluster.queue import check_member_count, check_queue
from zerolab.plan.cluster.resources import FILES, Resources
from zerolab.plan.cluster.runtime import Runtime, plan_runtime
from zerolab.plan.cluster.storage import StoragePlan
from zerolab.plan.cluster.vms import VmPlan, plan_vms
from zerolab.plan.findings import Findings
from zerolab.plan.fit.runs import RunPlan, plan_run, with_fallbacks
from zerolab.plan.fit.verdict import judge
from zerolab.plan.fit.ways_out import with_room_for_the_model
from zerolab.plan.run.own_file import OwnFile
from zerolab.plan.run.zero import preset_named


@dataclass(frozen=True)
class Plan:
    """Means something only if `findings` has no problems."""

    lab: Lab
    source: str
    """The key from which the machines come."""
    nodes: dict[str, NodePlan]
    vms: dict[str, VmPlan]
    """In the order in which they are created."""
    kubernetes: KubernetesPlan | None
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


def plan_lab(
    lab: Lab,
    models: Mapping[str, Model],
    private_ca: str = "",
    files: Mapping[str, OwnFile] | None = None,
) -> Plan:
    """`private_ca` is what `network.ca_file` holds. `files`, like `models`, go by the run."""
    findings = Findings()
    hardware = plan_hardware(lab, findings)
    source, nodes = hardware.source, hardware.all_nodes
    kubernetes = plan_kubernetes(lab, source, findings)
    network = plan_network(lab, source, nodes, private_ca, findings)
    vms = plan_vms(lab, nodes, hardware.storage, findings) if source == "proxmox" else {}
    driver = plan_driver(lab, source, nodes, findings)

    check_queue(lab, hardware.quota, findings)
    check_member_count(lab, sum(node.training for node in nodes.values()), hardware.quota, findings)
    paths = (RunPath(name, written_as=lab.written_name(name)) for name in lab.runs)
    runs = plan_runs(paths, hardware, models, files or {}, findings)
    if source == "sandbox" and lab.image:
        findings.blocker("image", "the sandbox has no way out, so it cannot pull one", "remove it")
    return Plan(
        lab=lab,
        source=source,
        nodes=nodes,
        vms=vms,
        kubernetes=kubernetes,
        network=network,
        driver=driver,
        quota=hardware.quota,
        storage=hardware.storage,
        precision=hardware.precision[0],
        runs=runs,
        runtime=plan_runtime(lab, network),
        findings=findings,
    )


def plan_runs(
    paths: Iterable[RunPath],
    hardware: Hardware,
    models: Mapping[str, Model],
    files: Mapping[str, OwnFile],
    findings: Findings,
) -> dict[str, RunPlan]:
    runs, problems = {}, {}
    for path in paths:
        if not hardware.lab.runs[name := path.name].enabled:
            continue
        plan = partial(_plan_run, path, models[name], files.get(name))
        own = Findings(blockers=findings.blockers, notes=findings.notes)
        if planned := plan(hardware, own):
            runs[name] = with_fallbacks(planned)
            judge(path, planned, models[name], hardware, plan, own)
        elif own.growth:
            own.problems = with_room_for_the_model(path, own, hardware, plan)
        problems[name] = own.problems
    findings.problems += _attributed(problems, hardware.lab)
    findings.notes[:] = dict.fromkeys(findings.notes)
    return runs


def _attributed(problems: dict[str, list[Problem]], lab: Lab) -> list[Problem]:
    """A problem that only some runs of a sweep have names their values."""
    found = []
    for name, own in problems.items():
        siblings = [problems[n] for n in problems if lab.written_name(n) == lab.written_name(name)]
        for problem in own:
            is_common = all(problem in each for each in siblings)
            message = f"with {lab.runs[name].combination}: {problem.message}"
            found.append(problem if is_common else replace(problem, message=message))
    return list(dict.fromkeys(found))


def _plan_run(
    path: RunPath, model: Model, file: OwnFile | None, hardware: Hardware, findings: Findings
) -> RunPlan | None:
    run = hardware.lab.runs[path.name]
    if run.deepspeed_config and not (file or preset_named(run.deepspeed_config)):
        model = Model(model.kind, model.revision)  # without its file, memory says nothing
    return plan_run(path, run, model, hardware, findings, file)

"""The lab's queues, and what keeps a job that can never start from standing in their way."""

from collections.abc import Mapping
from pathlib import Path

import pulumi

from zerolab.addons import KUEUE
from zerolab.components.addons.kueue import METRICS_PORT
from zerolab.components.cluster.manifests import (
    UNPRIVILEGED,
    WHERE_JOBS_RUN,
    Manifest,
    Namespace,
    declare,
    manifest,
    role_binding,
    workload,
)
from zerolab.components.crds import KUEUE_WEBHOOKS
from zerolab.components.tenancy import job_rules
from zerolab.components.tenancy.policies import declare_policy
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.units import format_cpu, format_size
from zerolab.plan.cluster.queue import COHORT, DEFAULT_QUEUE, PRIORITIES, queue_of, queue_size
from zerolab.plan.cluster.resources import GPU, Resources
from zerolab.plan.cluster.runtime import POD_GROUP, POD_USER
from zerolab.plan.planner import Plan
from zerolab.plan.published import FILLED_ANNOTATION, KEEPER, NAMESPACE, QUEUE_MAP
from zerolab.plan.spaces import MEMBER_NAMESPACE

_VERSION = "kueue.x-k8s.io/v1beta2"
_RBAC = "rbac.authorization.k8s.io/v1"
_RELAY_PORT = 8080


class Queue(pulumi.ComponentResource):
    """A cohort holds all that there is, and each queue borrows from it."""

    def __init__(
        self,
        name: str,
        plan: Plan,
        system: Namespace,
        training: Namespace,
        members: Mapping[str, Namespace],
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("zerolab:index:Queue", name, None, opts)
        assert plan.quota
        size, lab = queue_size(plan.quota), plan.lab
        limits = {DEFAULT_QUEUE: None} | {queue_of(lab, u): lab.gpu_limit(u) for u in lab.users}
        # These stay, like the CRDs. Kueue holds their deletion up for as long as a job uses them.
        for body in (
            manifest(_VERSION, "ResourceFlavor", COHORT, spec={}),  # as Kueue would write it
            manifest(_VERSION, "Cohort", COHORT, spec=_amounts(size)),
            *(_cluster_queue(queue, limit) for queue, limit in limits.items()),
        ):
            declare(self, body, retain_on_delete=True)
        for user, namespace in {ADMINISTRATOR: training, **members}.items():
            queue = queue_of(lab, user)
            spec = {"clusterQueue": f"{COHORT}-{queue}"}
            declare(self, manifest(_VERSION, "LocalQueue", queue, spec=spec), namespace)
        for priority, value in PRIORITIES.items():
            declare(self, manifest(_VERSION, "WorkloadPriorityClass", priority, value=value))
        for policy in job_rules.for_the_queue(plan, size, list(limits)):
            declare_policy(self, policy)
        filled = {"annotations": {FILLED_ANNOTATION: KEEPER}}
        rule = {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [QUEUE_MAP]}
        for body in (
            manifest("v1", "ConfigMap", QUEUE_MAP, metadata=filled),
            manifest(_RBAC, "Role", KEEPER, rules=[{**rule, "verbs": ["patch"]}]),
            role_binding(KEEPER, "Role", KEEPER, [KUEUE.deployment]),
        ):
            declare(self, body, training)
        # Its first start waits for the Ray image, as the nodes' own pods do.
        declare(self, workload("Deployment", KEEPER, _keeper(plan, system), 3600), system)
        self.register_outputs({})


def _amounts(size: Resources, gpu_limit: int | None = None) -> Manifest:
    amounts = {
        "cpu": format_cpu(size.cpu_millis),
        "memory": format_size(size.memory_bytes) if size.memory_bytes else "0",
        GPU: str(size.gpus),
        "pods": str(size.pods),
    }
    resources = {name: {"name": name, "nominalQuota": amount} for name, amount in amounts.items()}
    if gpu_limit:
        resources[GPU]["borrowingLimit"] = str(gpu_limit)
    flavor = {"name": COHORT, "resources": list(resources.values())}
    return {"resourceGroups": [{"coveredResources": list(amounts), "flavors": [flavor]}]}


def _cluster_queue(queue: str, gpu_limit: int | None) -> Manifest:
    spec = {
        "cohortName": COHORT,
        "namespaceSelector": WHERE_JOBS_RUN,
        # Or a stream of small jobs would keep a large one waiting for ever.
        "queueingStrategy": "StrictFIFO",
        **_amounts(Resources(), gpu_limit),
    }
    return manifest(_VERSION, "ClusterQueue", f"{COHORT}-{queue}", spec=spec)


def _keeper(plan: Plan, system: Namespace) -> dict[str, object]:
    def container(name: str, program: str, *arguments: str) -> dict[str, object]:
        source = Path(__file__).with_name(program).read_text("utf-8")
        return {
            "name": name,
            "image": plan.runtime.image,
            "command": ["python", "-u", "-c", source, *arguments],
            "resources": {
                "requests": {"cpu": "5m", "memory": "32Mi"},
                "limits": {"memory": "512Mi"},
            },
            "securityContext": UNPRIVILEGED,
        }

    metrics = f"https://{KUEUE_WEBHOOKS}.{system.name}.svc:{METRICS_PORT}/metrics"
    relay = container("metrics", "queue_metrics.py", metrics, str(_RELAY_PORT))
    return {
        "serviceAccountName": KUEUE.deployment,
        "terminationGracePeriodSeconds": 1,
        "tolerations": [{"key": GPU, "operator": "Exists"}],
        "securityContext": {"runAsUser": POD_USER, "runAsGroup": POD_GROUP},
        "containers": [
            container("keeper", "queue_keeper.py", NAMESPACE, MEMBER_NAMESPACE),
            {**relay, "ports": [{"name": "metrics", "containerPort": _RELAY_PORT}]},
        ],
    }

"""The lab's queues, and the pod of their keeper."""

import json
from collections.abc import Mapping
from pathlib import Path

import pulumi

from zerolab.addons import KUEUE
from zerolab.cache import fingerprint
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
from zerolab.components.tenancy.file_pods import environment, whole_export
from zerolab.components.tenancy.policies import declare_policy
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.stack import SHARED
from zerolab.lab.units import format_cpu, format_size
from zerolab.plan.cluster.queue import (
    COHORT,
    DEFAULT_QUEUE,
    LOW_QUEUE,
    PRIORITIES,
    queue_of,
    queue_size,
)
from zerolab.plan.cluster.resources import GPU, Resources
from zerolab.plan.cluster.runtime import POD_GROUP, POD_USER
from zerolab.plan.planner import Plan
from zerolab.plan.published import FILLED_ANNOTATION, KEEPER, NAMESPACE, QUEUE_MAP
from zerolab.plan.spaces import MEMBER_NAMESPACE, RECORDS

_VERSION = "kueue.x-k8s.io/v1beta2"
_RBAC = "rbac.authorization.k8s.io/v1"
_RELAY_PORT = 8080
_CODE = "/opt/zerolab"


class Queue(pulumi.ComponentResource):
    """A cohort holds all that there is, and each queue borrows from it."""

    def __init__(
        self,
        name: str,
        plan: Plan,
        nfs_server: str,
        system: Namespace,
        training: Namespace,
        members: Mapping[str, Namespace],
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("zerolab:index:Queue", name, None, opts)
        assert plan.quota
        size, lab = queue_size(plan.quota), plan.lab
        limits = {queue_of(lab, user): lab.gpu_limit(user) for user in lab.users}
        limits = {DEFAULT_QUEUE: None, LOW_QUEUE: None, **limits}
        # These stay, like the CRDs. Kueue holds their deletion up for as long as a job uses them.
        for body in (
            manifest(_VERSION, "ResourceFlavor", COHORT, spec={}),  # as Kueue would write it
            manifest(_VERSION, "Cohort", COHORT, spec=_amounts(size)),
            *(_cluster_queue(queue, limit) for queue, limit in limits.items()),
        ):
            declare(self, body, retain_on_delete=True)
        for user, namespace in {ADMINISTRATOR: training, **members}.items():
            for queue in queue_of(lab, user), LOW_QUEUE:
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
        sources = sorted(Path(__file__).with_name("keeper").glob("*.py"))
        code = {file.name: file.read_text("utf-8") for file in sources}
        shipped = declare(self, manifest("v1", "ConfigMap", KEEPER, data=code), system)
        pod = _keeper(plan, nfs_server, system, fingerprint(code))
        # Its first start waits for the Ray image. Two at once would write the accounts twice.
        in_turn = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
        keeper = workload("Deployment", KEEPER, pod, 3600, strategy=in_turn)
        declare(self, keeper, system, depends_on=[shipped])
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
        # No job passes another unless the keeper says so, or a large one could wait for ever.
        "queueingStrategy": "StrictFIFO",
        **_amounts(Resources(), gpu_limit),
    }
    if queue != LOW_QUEUE:
        # With this, a job that does not fit also keeps those of other queues from passing it.
        spec["preemption"] = {
            "reclaimWithinCohort": "LowerPriority",
            "borrowWithinCohort": {
                "policy": "LowerPriority",
                "maxPriorityThreshold": PRIORITIES["low"] // 2,
            },
            "withinClusterQueue": "Never",
        }
    return manifest(_VERSION, "ClusterQueue", f"{COHORT}-{queue}", spec=spec)


def _keeper(plan: Plan, nfs_server: str, system: Namespace, version: str) -> dict[str, object]:
    code = {"name": "code", "mountPath": f"{_CODE}/keeper"}

    def container(name: str, module: str, *arguments: str) -> dict[str, object]:
        return {
            "name": name,
            "image": plan.runtime.image,
            "command": ["python", "-u", "-m", module, *arguments],
            # New code must make a new pod.
            "env": environment({"PYTHONPATH": _CODE, "VERSION": version}),
            "resources": {
                "requests": {"cpu": "5m", "memory": "32Mi"},
                "limits": {"memory": "512Mi"},
            },
            "securityContext": UNPRIVILEGED,
            "volumeMounts": [code],
        }

    settings = {
        "namespace": NAMESPACE,
        "system_namespace": system.name,
        "members_prefix": MEMBER_NAMESPACE,
        "administrator": ADMINISTRATOR,
        "cohort": COHORT,
        "records": RECORDS,
    }
    keeper = container("keeper", "keeper", json.dumps(settings))
    metrics = f"https://{KUEUE_WEBHOOKS}.{system.name}.svc:{METRICS_PORT}/metrics"
    relay = container("metrics", "keeper.metrics_relay", metrics, str(_RELAY_PORT))
    return {
        "serviceAccountName": KUEUE.deployment,
        "terminationGracePeriodSeconds": 1,
        "tolerations": [{"key": GPU, "operator": "Exists"}],
        "securityContext": {"runAsUser": POD_USER, "runAsGroup": POD_GROUP},
        "containers": [
            {**keeper, "volumeMounts": [code, {"name": "shared", "mountPath": SHARED}]},
            {**relay, "ports": [{"name": "metrics", "containerPort": _RELAY_PORT}]},
        ],
        "volumes": [
            {"name": "code", "configMap": {"name": KEEPER}},
            whole_export(plan, nfs_server),
        ],
    }

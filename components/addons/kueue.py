"""The Kueue controller, for the RayJobs and Jobs of the lab's namespaces and nothing else."""

import json

import pulumi

from zerolab.addons import KUEUE
from zerolab.cache import fingerprint
from zerolab.components.cluster.manifests import (
    NEAR_CONTROL_PLANE,
    UNPRIVILEGED,
    WHERE_JOBS_RUN,
    Manifest,
    Namespace,
    declare,
    manifest,
    role_binding,
    role_rules,
    service_account,
    workload,
)
from zerolab.components.crds import KUEUE_WEBHOOKS, Crds
from zerolab.plan.cluster.queue import PODS_READY_MINUTES
from zerolab.plan.published import APP_LABEL, FILLED_ANNOTATION

_NAME = KUEUE.deployment
METRICS_PORT = 8443
_WEBHOOK_PORT = 9443
_HEALTH_PORT = 8081
_CERTIFICATE = "kueue-webhook-server-cert"
_READ = "get list watch"
_QUEUES = ("admissionchecks", "clusterqueues", "cohorts", "localqueues", "workloads")
_OWN = (*_QUEUES, "resourceflavors", "topologies", "workloadpriorityclasses")
_RULES = (
    ("kueue.x-k8s.io", " ".join(_OWN), f"{_READ} create update patch delete"),
    ("kueue.x-k8s.io", " ".join(f"{kind}/status" for kind in _QUEUES), "get update patch"),
    ("kueue.x-k8s.io", " ".join(f"{kind}/finalizers" for kind in _OWN), "update"),
    ("ray.io", "rayjobs rayjobs/status rayjobs/finalizers", f"{_READ} update patch"),
    ("batch", "jobs jobs/status jobs/finalizers", f"{_READ} update patch"),
    ("ray.io", "rayclusters", _READ),
    ("", "limitranges namespaces nodes pods", _READ),
    ("", "events", "create update patch"),
    ("node.k8s.io", "runtimeclasses", _READ),
    ("scheduling.k8s.io", "priorityclasses", _READ),
    # It writes its own certificate into these.
    (
        "admissionregistration.k8s.io",
        "mutatingwebhookconfigurations validatingwebhookconfigurations",
        f"{_READ} update",
    ),
    ("apiextensions.k8s.io", "customresourcedefinitions", f"{_READ} update"),
    # It asks who reads its metrics.
    ("authentication.k8s.io", "tokenreviews", "create"),
    ("authorization.k8s.io", "subjectaccessreviews", "create"),
    ("", "/metrics", "get"),
)
_CONFIG = {
    "apiVersion": "config.kueue.x-k8s.io/v1beta2",
    "kind": "Configuration",
    "health": {"healthProbeBindAddress": f":{_HEALTH_PORT}"},
    "metrics": {"bindAddress": f":{METRICS_PORT}", "enableClusterQueueResources": True},
    "webhook": {"port": _WEBHOOK_PORT},
    "leaderElection": {"leaderElect": False},
    "integrations": {"frameworks": ["batch/job", "ray.io/rayjob"]},
    "resources": {"excludeResourcePrefixes": ["rdma/"]},  # pods share these adapters
    "managedJobsNamespaceSelector": WHERE_JOBS_RUN,
    # Kueue counts the whole lab and not each node, so a job that it starts may find no place.
    "waitForPodsReady": {
        "timeout": f"{PODS_READY_MINUTES}m",
        "requeuingStrategy": {"timestamp": "Creation", "backoffMaxSeconds": 900},
    },
    "featureGates": {"VisibilityOnDemand": False, "MultiKueue": False},
}


class Kueue(pulumi.ComponentResource):
    def __init__(
        self,
        name: str,
        kubeconfig: pulumi.Input[str],
        system: Namespace,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("zerolab:index:Kueue", name, None, opts)
        crds = Crds(f"{name}-crds", KUEUE, kubeconfig, self)
        metadata = {"annotations": {FILLED_ANNOTATION: _NAME}}
        secrets = role_rules([("", "secrets", f"{_READ} update")])
        ports = [
            {"name": "webhooks", "port": 443, "targetPort": _WEBHOOK_PORT},
            {"name": "own-metrics", "port": METRICS_PORT, "targetPort": METRICS_PORT},
        ]
        service = {"selector": {APP_LABEL: _NAME}, "ports": ports}
        no_wait = {"annotations": {"pulumi.com/skipAwait": "true"}}
        in_namespace = (
            manifest("v1", "ConfigMap", _NAME, data={"config.json": json.dumps(_CONFIG, indent=1)}),
            manifest("v1", "Secret", _CERTIFICATE, metadata=metadata),
            manifest("rbac.authorization.k8s.io/v1", "Role", _NAME, rules=secrets),
            role_binding(_NAME, "Role", _NAME, [_NAME]),
            manifest("v1", "Service", KUEUE_WEBHOOKS, metadata=no_wait, spec=service),
        )
        # All after the CRDs, which refuse a cluster that has a Kueue of its own.
        needs = [
            *service_account(self, _NAME, system, _RULES),
            *(declare(self, body, system, depends_on=[crds]) for body in in_namespace),
            declare(self, _webhook("Mutating", "mutate", system), depends_on=[crds]),
            declare(self, _webhook("Validating", "validate", system), depends_on=[crds]),
        ]
        controller = workload("Deployment", _NAME, _pod(), strategy={"type": "Recreate"})
        self.controller = declare(self, controller, system, depends_on=needs)
        self.register_outputs({})


def _webhook(kind: str, action: str, system: Namespace) -> Manifest:
    """Only for new RayJobs, so that they can be stopped, and the lab destroyed, without Kueue.

    A plain Job comes suspended, as `job_rules` demands, and so needs no webhook.
    """
    service = {"name": KUEUE_WEBHOOKS, "namespace": system.name}
    rule = {"apiGroups": ["ray.io"], "apiVersions": ["v1"], "resources": ["rayjobs"]}
    hook = {
        "name": f"{action[0]}rayjob.kb.io",
        "clientConfig": {"service": {**service, "path": f"/{action}-ray-io-v1-rayjob"}},
        "rules": [{**rule, "operations": ["CREATE"]}],
        "namespaceSelector": WHERE_JOBS_RUN,
        "failurePolicy": "Fail",
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    # Kueue finds it by this name.
    name = f"kueue-{kind.lower()}-webhook-configuration"
    version = "admissionregistration.k8s.io/v1"
    return manifest(version, f"{kind}WebhookConfiguration", name, webhooks=[hook])


def _pod() -> dict[str, object]:
    return {
        "serviceAccountName": _NAME,
        **NEAR_CONTROL_PLANE,
        "terminationGracePeriodSeconds": 5,
        "containers": [
            {
                "name": _NAME,
                "image": KUEUE.image,
                "command": ["/manager", "--config=/etc/kueue/config.json"],
                # It reads its settings once, so new ones must make a new pod.
                "env": [{"name": "SETTINGS", "value": fingerprint(_CONFIG)}],
                "readinessProbe": {
                    "httpGet": {"path": "/readyz", "port": _HEALTH_PORT},
                    "periodSeconds": 2,
                    "timeoutSeconds": 10,
                },
                "resources": {
                    "requests": {"cpu": "50m", "memory": "128Mi"},
                    "limits": {"memory": "512Mi"},
                },
                "securityContext": {**UNPRIVILEGED, "readOnlyRootFilesystem": True},
                "volumeMounts": [
                    {"name": "config", "mountPath": "/etc/kueue"},
                    {"name": "certificate", "mountPath": "/tmp/k8s-webhook-server/serving-certs"},
                ],
            }
        ],
        "volumes": [
            {"name": "config", "configMap": {"name": _NAME}},
            {"name": "certificate", "secret": {"secretName": _CERTIFICATE}},
        ],
    }

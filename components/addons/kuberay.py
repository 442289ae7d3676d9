"""The KubeRay operator, outside the quota."""

from collections.abc import Sequence

import pulumi

from zerolab.addons import KUBERAY
from zerolab.components.cluster.manifests import (
    NEAR_CONTROL_PLANE,
    UNPRIVILEGED,
    Namespace,
    declare,
    service_account,
    workload,
)
from zerolab.components.crds import Crds
from zerolab.plan.published import NAMESPACE, SYSTEM_NAMESPACE

_READ = "get list watch"
_ALL = f"{_READ} create update patch delete"
_KINDS = ("rayclusters", "raycronjobs", "rayjobs", "rayservices")
# What RayClusters, RayJobs and RayServices need, without ingresses, gateways or cert-manager.
_RULES = (
    ("ray.io", " ".join(_KINDS), _ALL),
    ("ray.io", " ".join(f"{kind}/status" for kind in _KINDS), "get update patch"),
    ("ray.io", " ".join(f"{kind}/finalizers" for kind in _KINDS), "update"),
    ("", "pods", f"{_ALL} deletecollection"),
    (
        "",
        "pods/status services services/status secrets serviceaccounts persistentvolumeclaims",
        _ALL,
    ),
    ("", "pods/proxy services/proxy", "get create update patch"),
    ("", "pods/resize", "patch"),
    ("", "nodes", _READ),
    ("batch", "jobs", _ALL),
    ("discovery.k8s.io", "endpointslices", _READ),
    ("events.k8s.io", "events", "create patch"),
    ("networking.k8s.io", "networkpolicies", _ALL),
    ("rbac.authorization.k8s.io", "roles rolebindings", f"{_READ} create update delete"),
)


class KubeRay(pulumi.ComponentResource):
    namespace: Namespace

    def __init__(
        self,
        name: str,
        kubeconfig: pulumi.Input[str],
        opts: pulumi.ResourceOptions | None = None,
        watched: Sequence[str] = (NAMESPACE,),
    ) -> None:
        """`watched` has the namespaces that it acts in. Empty means all."""
        super().__init__("zerolab:index:KubeRay", name, None, opts)
        crds = Crds(f"{name}-crds", KUBERAY, kubeconfig, self)
        self.namespace = Namespace(self, SYSTEM_NAMESPACE, "privileged")
        rights = service_account(self, KUBERAY.deployment, self.namespace, _RULES)
        operator = workload(
            "Deployment", KUBERAY.deployment, _pod(watched), strategy={"type": "Recreate"}
        )
        self.operator = declare(self, operator, self.namespace, depends_on=[crds, *rights])
        self.register_outputs({})


def _pod(watched: Sequence[str]) -> dict[str, object]:
    return {
        "serviceAccountName": KUBERAY.deployment,
        **NEAR_CONTROL_PLANE,
        "containers": [
            {
                "name": "operator",
                "image": KUBERAY.image,
                "command": ["/manager"],
                "args": [
                    "--enable-leader-election=false",
                    f"--watch-namespace={','.join(watched)}",
                ],
                # Our workers wait for their head themselves, and `ray start` tries again too.
                "env": [{"name": "ENABLE_INIT_CONTAINER_INJECTION", "value": "false"}],
                "readinessProbe": {
                    "httpGet": {"path": "/readyz", "port": 8082},
                    "periodSeconds": 2,
                },
                "resources": {
                    "requests": {"cpu": "100m", "memory": "256Mi"},
                    "limits": {"memory": "512Mi"},
                },
                "securityContext": {**UNPRIVILEGED, "readOnlyRootFilesystem": True},
            }
        ],
    }

"""The Kubernetes provider, and manifests as its resources."""

from collections.abc import Mapping, Sequence
from typing import Any

import pulumi
import pulumi_kubernetes

from zerolab.plan.published import APP_LABEL, SYSTEM_NAMESPACE
from zerolab.plan.spaces import JOBS_LABEL, MEMBER_NAMESPACE

Manifest = dict[str, Any]

UNPRIVILEGED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
WHERE_JOBS_RUN = {"matchExpressions": [{"key": JOBS_LABEL, "operator": "Exists"}]}
_CONTROL_PLANE = {"key": "node-role.kubernetes.io/control-plane", "operator": "Exists"}
_PREFERENCE = {"weight": 100, "preference": {"matchExpressions": [_CONTROL_PLANE]}}
NEAR_CONTROL_PLANE = {
    "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    "tolerations": [_CONTROL_PLANE],
    "affinity": {
        "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [_PREFERENCE]}
    },
}
"""For an operator's pod, which there takes no room from training."""
_RBAC = "rbac.authorization.k8s.io"

Rules = Sequence[tuple[str, str, str]]
"""Each is an API group, its resources or a path, and the verbs."""


def cluster_provider(
    kubeconfig: pulumi.Input[str], identifier: str | None, after: Sequence[pulumi.Resource]
) -> pulumi_kubernetes.Provider:
    return pulumi_kubernetes.Provider(
        "kubernetes",
        kubeconfig=kubeconfig,
        # With an identifier, a renewed kubeconfig replaces nothing.
        cluster_identifier=identifier,
        enable_config_map_mutable=True,
        enable_secret_mutable=True,
        opts=pulumi.ResourceOptions(depends_on=after),
    )


def manifest(api_version: str, kind: str, name: str, **body: Any) -> Manifest:
    metadata = {"name": name, **body.pop("metadata", {})}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def workload(
    kind: str, name: str, pod: Mapping[str, Any], timeout_s: int = 600, **spec: Any
) -> Manifest:
    """A Deployment or a DaemonSet. Pulumi waits up to `timeout_s` for its pods."""
    labels = {APP_LABEL: name}
    return manifest(
        "apps/v1",
        kind,
        name,
        metadata={"annotations": {"pulumi.com/timeoutSeconds": str(timeout_s)}},
        spec={
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
            **spec,
        },
    )


def declare(
    parent: pulumi.ComponentResource,
    body: Manifest,
    namespace: "Namespace | None" = None,
    **options: Any,
) -> pulumi.CustomResource:
    """The same resource as the SDK's class for that kind, without importing its many types."""
    metadata = dict(body["metadata"])
    # Takes back a field that someone edited by hand.
    metadata["annotations"] = {**metadata.get("annotations", {}), "pulumi.com/patchForce": "true"}
    opts = pulumi.ResourceOptions(parent=parent, **options)
    name = metadata["name"]
    if namespace:
        metadata["namespace"] = namespace.name
        if namespace.name.startswith(MEMBER_NAMESPACE):  # every member has one of that name
            name = f"{namespace.name}/{name}"
        opts = opts.merge(pulumi.ResourceOptions(depends_on=[namespace.resource]))
    group = body["apiVersion"] if "/" in body["apiVersion"] else f"core/{body['apiVersion']}"
    return pulumi.CustomResource(
        f"kubernetes:{group}:{body['kind']}", name, {**body, "metadata": metadata}, opts
    )


class Namespace:
    def __init__(
        self,
        parent: pulumi.ComponentResource,
        name: str,
        pod_security: str,
        labels: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        labels = {"pod-security.kubernetes.io/enforce": pod_security, **(labels or {})}
        self.name = name
        self.resource = declare(
            parent, manifest("v1", "Namespace", name, metadata={"labels": labels}), **options
        )


def role_rules(rules: Rules) -> list[Manifest]:
    return [
        {"nonResourceURLs": [what], "verbs": verbs.split()}
        if what.startswith("/")
        else {"apiGroups": [api], "resources": what.split(), "verbs": verbs.split()}
        for api, what, verbs in rules
    ]


def role_binding(
    name: str,
    role_kind: str,
    role: str,
    accounts: Sequence[str],
    kind: str = "RoleBinding",
    namespace: str = SYSTEM_NAMESPACE,
) -> Manifest:
    """`namespace` is that of the service accounts."""
    return manifest(
        f"{_RBAC}/v1",
        kind,
        name,
        roleRef={"apiGroup": _RBAC, "kind": role_kind, "name": role},
        subjects=[{"kind": "ServiceAccount", "name": a, "namespace": namespace} for a in accounts],
    )


def service_account(
    parent: pulumi.ComponentResource, name: str, namespace: Namespace, rules: Rules
) -> list[pulumi.Resource]:
    """With rights in the whole cluster."""
    own = f"zerolab-{name}"
    role = manifest(f"{_RBAC}/v1", "ClusterRole", own, rules=role_rules(rules))
    binding = role_binding(own, "ClusterRole", own, [name], "ClusterRoleBinding", namespace.name)
    account = declare(parent, manifest("v1", "ServiceAccount", name), namespace)
    return [account, declare(parent, role), declare(parent, binding)]

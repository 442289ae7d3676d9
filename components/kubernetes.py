"""The Kubernetes provider, and manifests as its resources."""

from collections.abc import Mapping, Sequence
from typing import Any

import pulumi
import pulumi_kubernetes

from zerolab.plan.published import APP_LABEL

Manifest = dict[str, Any]

UNPRIVILEGED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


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
    if namespace:
        metadata["namespace"] = namespace.name
        opts = opts.merge(pulumi.ResourceOptions(depends_on=[namespace.resource]))
    group = body["apiVersion"] if "/" in body["apiVersion"] else f"core/{body['apiVersion']}"
    return pulumi.CustomResource(
        f"kubernetes:{group}:{body['kind']}", metadata["name"], {**body, "metadata": metadata}, opts
    )


class Namespace:
    def __init__(
        self, parent: pulumi.ComponentResource, name: str, pod_security: str, **options: Any
    ) -> None:
        labels = {"pod-security.kubernetes.io/enforce": pod_security}
        self.name = name
        self.resource = declare(
            parent, manifest("v1", "Namespace", name, metadata={"labels": labels}), **options
        )


def service_account(
    parent: pulumi.ComponentResource,
    name: str,
    namespace: Namespace,
    rules: Sequence[tuple[str, str, str]],
) -> list[pulumi.Resource]:
    """With rights in the whole cluster. A rule is an API group, its resources and the verbs."""
    group = "rbac.authorization.k8s.io"
    role = manifest(
        f"{group}/v1",
        "ClusterRole",
        f"zerolab-{name}",
        rules=[
            {"apiGroups": [api], "resources": resources.split(), "verbs": verbs.split()}
            for api, resources, verbs in rules
        ],
    )
    binding = manifest(
        f"{group}/v1",
        "ClusterRoleBinding",
        f"zerolab-{name}",
        roleRef={"apiGroup": group, "kind": "ClusterRole", "name": f"zerolab-{name}"},
        subjects=[{"kind": "ServiceAccount", "name": name, "namespace": namespace.name}],
    )
    account = declare(parent, manifest("v1", "ServiceAccount", name), namespace)
    return [account, declare(parent, role), declare(parent, binding)]

"""A namespace in which jobs run, with the volumes that its pods may claim."""

from typing import Any

import pulumi

from zerolab.components.cluster.manifests import Namespace, declare, manifest
from zerolab.components.tenancy.network_policy import network_policy
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.lab.units import format_size
from zerolab.plan.cluster.runtime import ENVIRONMENTS_ON_NODE
from zerolab.plan.cluster.vms import SCRATCH_PATH
from zerolab.plan.planner import Plan
from zerolab.plan.published import (
    ENVIRONMENTS_CLAIM,
    QUOTA,
    SCRATCH_CLAIM,
    SERVERS,
    SERVES_LABEL,
    SHARED_CLAIM,
)
from zerolab.plan.spaces import JOBS_LABEL, namespace_of

# By default a node takes a name to be missing, and a file to be unchanged, for up to a minute.
NFS_OPTIONS = ["lookupcache=positive", "actimeo=3"]
# Kubernetes only matches a claim with it. A claim's size cannot change, so it is a constant.
_NOMINAL_SIZE = {"storage": "1Gi"}
# Pulumi would wait for a claim's storage class, and for a Service's first pod.
_NO_WAIT = {"annotations": {"pulumi.com/skipAwait": "true"}}


class TrainingSpace(pulumi.ComponentResource):
    """The administrator's, `ai-training`, with the lab's quota."""

    namespace: Namespace

    def __init__(
        self, name: str, plan: Plan, nfs_server: str, opts: pulumi.ResourceOptions | None = None
    ) -> None:
        super().__init__("zerolab:index:TrainingSpace", name, None, opts)
        assert plan.quota
        self.namespace = declare_space(self, plan, nfs_server, ADMINISTRATOR)
        quota = manifest("v1", "ResourceQuota", QUOTA, spec={"hard": plan.quota.as_quota()})
        self.quota = declare(self, quota, self.namespace)
        self.register_outputs({})


def _sources(plan: Plan, nfs_server: str) -> dict[str, dict[str, Any]]:
    sources = {
        SHARED_CLAIM: {
            "nfs": {"server": nfs_server, "path": plan.storage.path},
            "mountOptions": NFS_OPTIONS,
            "capacity": {"storage": format_size(max(plan.storage.size_bytes, 2**30))},
            "accessModes": ["ReadWriteMany"],
        },
        ENVIRONMENTS_CLAIM: {
            "hostPath": {"path": ENVIRONMENTS_ON_NODE, "type": "DirectoryOrCreate"},
            "capacity": _NOMINAL_SIZE,
            "accessModes": ["ReadOnlyMany"],
        },
    }
    if any(node.scratch_bytes for node in plan.lab.nodes.values()):
        sources[SCRATCH_CLAIM] = {
            "hostPath": {"path": SCRATCH_PATH, "type": "Directory"},
            "capacity": _NOMINAL_SIZE,
            "accessModes": ["ReadWriteMany"],
        }
    return sources


def declare_space(
    parent: pulumi.ComponentResource, plan: Plan, nfs_server: str, user: str
) -> Namespace:
    """A member's claims are of the whole volumes too. `job_rules` keeps pods to their own parts."""
    sources, is_member = _sources(plan, nfs_server), user != ADMINISTRATOR
    names = {
        claim: f"{namespace_of(user) if is_member else 'zerolab'}-{claim}" for claim in sources
    }
    kept = {"storageClassName": "", "persistentVolumeReclaimPolicy": "Retain"}
    volumes = [
        declare(parent, manifest("v1", "PersistentVolume", names[claim], spec=source | kept))
        for claim, source in sources.items()
    ]
    # A finished job's pod keeps its claims, and those keep the volumes. So on destroy the
    # namespace goes first, and takes the claims along.
    labels = {JOBS_LABEL: "member" if is_member else "administrator"}
    namespace = Namespace(parent, namespace_of(user), "baseline", labels, depends_on=volumes)
    for claim, source in sources.items():
        spec = {
            "volumeName": names[claim],
            "storageClassName": "",
            "accessModes": source["accessModes"],
            "resources": {"requests": _NOMINAL_SIZE},
        }
        body = manifest("v1", "PersistentVolumeClaim", claim, metadata=_NO_WAIT, spec=spec)
        declare(parent, body, namespace, deleted_with=namespace.resource)
    servers = {"clusterIP": "None", "selector": {SERVES_LABEL: "true"}}
    declare(parent, manifest("v1", "Service", SERVERS, metadata=_NO_WAIT, spec=servers), namespace)
    if plan.lab.users:
        declare(parent, network_policy(plan, is_member), namespace)
    return namespace

"""The namespace `ai-training`: its quota, and the volumes that its pods may claim."""

import pulumi

from zerolab.components.cluster.manifests import Namespace, declare, manifest
from zerolab.lab.units import format_size
from zerolab.plan.cluster.runtime import ENVIRONMENTS_ON_NODE
from zerolab.plan.cluster.vms import SCRATCH_PATH
from zerolab.plan.planner import Plan
from zerolab.plan.published import (
    ENVIRONMENTS_CLAIM,
    NAMESPACE,
    QUOTA,
    SCRATCH_CLAIM,
    SERVERS,
    SERVES_LABEL,
    SHARED_CLAIM,
)

# By default a node takes a name to be missing, and a file to be unchanged, for up to a minute.
NFS_OPTIONS = ["lookupcache=positive", "actimeo=3"]
# Kubernetes only matches a claim with it. A claim's size cannot change, so it is a constant.
_NOMINAL_SIZE = {"storage": "1Gi"}


class TrainingSpace(pulumi.ComponentResource):
    namespace: Namespace

    def __init__(
        self, name: str, plan: Plan, nfs_server: str, opts: pulumi.ResourceOptions | None = None
    ) -> None:
        super().__init__("zerolab:index:TrainingSpace", name, None, opts)
        assert plan.quota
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
        volumes = [
            declare(
                self,
                manifest(
                    "v1",
                    "PersistentVolume",
                    f"zerolab-{claim}",
                    spec={
                        **source,
                        "storageClassName": "",
                        "persistentVolumeReclaimPolicy": "Retain",
                    },
                ),
            )
            for claim, source in sources.items()
        ]
        # A finished job's pod keeps its claims, and those keep the volumes. So on destroy the
        # namespace goes first, and takes the claims along.
        self.namespace = Namespace(self, NAMESPACE, "baseline", depends_on=volumes)
        for claim, source in sources.items():
            spec = {
                "volumeName": f"zerolab-{claim}",
                "storageClassName": "",
                "accessModes": source["accessModes"],
                "resources": {"requests": _NOMINAL_SIZE},
            }
            # Pulumi would warn that it has no storage class. The file pod waits for it anyway.
            metadata = {"annotations": {"pulumi.com/skipAwait": "true"}}
            body = manifest("v1", "PersistentVolumeClaim", claim, metadata=metadata, spec=spec)
            declare(self, body, self.namespace, deleted_with=self.namespace.resource)
        quota = manifest("v1", "ResourceQuota", QUOTA, spec={"hard": plan.quota.as_quota()})
        self.quota = declare(self, quota, self.namespace)
        servers = {"clusterIP": "None", "selector": {SERVES_LABEL: "true"}}
        body = manifest("v1", "Service", SERVERS, metadata=metadata, spec=servers)
        declare(self, body, self.namespace)
        self.register_outputs({})

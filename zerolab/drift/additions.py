"""What others have added to the cluster, where it grants access, blocks jobs or exposes data.

In a cluster that is not ours, only what concerns the lab's namespaces, queue or storage counts.
"""

import json
from collections.abc import Iterator

from zerolab.drift.kubectl import kubectl, resource_name
from zerolab.drift.report import Change
from zerolab.drift.state import Deployed
from zerolab.drift.texts import shown
from zerolab.jobs.backends.cluster.maintenance import blocking_taints
from zerolab.kube import Kube, Object, path_of
from zerolab.plan.cluster.queue import COHORT
from zerolab.plan.cluster.resources import GPU
from zerolab.plan.spaces import JOBS_LABEL, user_in

_RBAC = "rbac.authorization.k8s.io/v1"
_ADMISSION = "admissionregistration.k8s.io/v1"
_KUEUE = "kueue.x-k8s.io/v1beta2"
_OUTSIDE_THE_QUEUE = "runs pods outside the queue"
# Each kind's collection, and what any such object does.
_IN_OUR_NAMESPACES = {
    "ResourceQuota": ("resourcequotas", "limits jobs"),
    "LimitRange": ("limitranges", "limits or resizes pods"),
    "NetworkPolicy": ("networking.k8s.io/v1/networkpolicies", "opens or closes pods' ports"),
    "Ingress": ("networking.k8s.io/v1/ingresses", "publishes a Service"),
    "PersistentVolumeClaim": ("persistentvolumeclaims", "gives jobs a volume"),
    "LocalQueue": (f"{_KUEUE}/localqueues", "is another way into the queue"),
    "Deployment": ("apps/v1/deployments", _OUTSIDE_THE_QUEUE),
    "DaemonSet": ("apps/v1/daemonsets", _OUTSIDE_THE_QUEUE),
    "StatefulSet": ("apps/v1/statefulsets", _OUTSIDE_THE_QUEUE),
    "CronJob": ("batch/v1/cronjobs", "keeps making jobs"),
}
_IN_OUR_CLUSTER = {
    "MutatingWebhookConfiguration": (
        f"{_ADMISSION}/mutatingwebhookconfigurations",
        "can read and change what is submitted",
    ),
    "ValidatingWebhookConfiguration": (
        f"{_ADMISSION}/validatingwebhookconfigurations",
        "can read and refuse what is submitted",
    ),
    "ValidatingAdmissionPolicyBinding": (
        f"{_ADMISSION}/validatingadmissionpolicybindings",
        "can refuse what is submitted",
    ),
}
# Kubernetes and kubeadm bind roles to their own parts, and these few to everyone.
_FOR_EVERYONE = ("system:authenticated", "system:unauthenticated", "system:anonymous")
_PUBLIC_ROLES = (
    *("system:basic-user", "system:discovery", "system:public-info-viewer"),
    *("system:cluster-trust-bundle-discovery", "kubeadm:bootstrap-signer-clusterinfo"),
)
_CLUSTERS_OWN = ("kube-system", "kube-public")

Found = Iterator[tuple[Object, str]]
"""Objects, each with what it does."""


class Additions:
    def __init__(self, kube: Kube, deployed: Deployed) -> None:
        self._kube, self._deployed = kube, deployed
        self._is_our_cluster = bool(deployed.control_plane)
        self._declared = set(map(_key, deployed.objects))
        self._namespaces = {name for kind, _, name in self._declared if kind == "Namespace"}

    def changes(self) -> Iterator[Change]:
        for found in (self._of_any_kind, self._ways_in, self._volumes, self._queues):
            yield from (self._added(item, effect) for item, effect in found())
        yield from self._bindings()
        if self._is_our_cluster:
            yield from (self._added(item, effect) for item, effect in self._beside_the_lab())
            yield from self._nodes()

    def _added(self, item: Object, effect: str) -> Change:
        delete = kubectl(self._deployed, item, "delete")
        return Change(resource_name(item), "added", None, shown("", effect), (delete,))

    def _others(self, kind: str, collection: str, **query: str) -> Iterator[Object]:
        """Those of the whole cluster that the stack has not declared."""
        for item in (self._kube.find(path_of(collection), "GET", **query) or {}).get("items", []):
            item["kind"] = kind
            if _key(item) not in self._declared and "deletionTimestamp" not in item["metadata"]:
                yield item

    def _is_among_ours(self, item: Object) -> bool:
        return item["metadata"].get("namespace") in self._namespaces

    def _of_any_kind(self) -> Found:
        for kind, (collection, effect) in _IN_OUR_NAMESPACES.items():
            found = filter(self._is_among_ours, self._others(kind, collection))
            yield from ((item, effect) for item in found)

    def _ways_in(self) -> Found:
        for service in self._others("Service", "services"):
            spec = service["spec"]
            is_open = spec["type"] in ("NodePort", "LoadBalancer") or spec.get("externalIPs")
            if is_open and (self._is_our_cluster or self._is_among_ours(service)):
                yield service, f"is reachable from outside the cluster, as a {spec['type']}"
        tokens = "type=kubernetes.io/service-account-token"
        for secret in self._others("Secret", "secrets", fieldSelector=tokens):
            if self._is_our_cluster or self._is_among_ours(secret):
                account = secret["metadata"]["annotations"]["kubernetes.io/service-account.name"]
                yield secret, f"lets its reader act as {account} for ever"

    def _volumes(self) -> Found:
        volumes = (o for o in self._deployed.objects if o["kind"] == "PersistentVolume")
        exports = [nfs for volume in volumes if (nfs := volume["spec"].get("nfs"))]
        for volume in self._others("PersistentVolume", "persistentvolumes"):
            nfs = volume["spec"].get("nfs", {})
            if any(_overlap(nfs, export) for export in exports):
                yield volume, "opens /shared to whoever claims it"
            elif self._is_our_cluster and volume["spec"].keys() & {"hostPath", "local"}:
                yield volume, "opens a folder of a node to whoever claims it"

    def _queues(self) -> Found:
        for queue in self._others("ClusterQueue", f"{_KUEUE}/clusterqueues"):
            # The stack leaves behind the queue of a member who has gone.
            was_ours = "pulumi.com/patchForce" in queue["metadata"].get("annotations", {})
            if self._deployed.lab.queue and queue["spec"].get("cohortName") == COHORT:
                yield from [(queue, "draws on the lab's quota")] * (not was_ours)
        for namespace in self._others("Namespace", "namespaces", labelSelector=JOBS_LABEL):
            yield namespace, "may use the lab's queue"

    def _beside_the_lab(self) -> Found:
        for kind, (collection, effect) in _IN_OUR_CLUSTER.items():
            yield from ((item, effect) for item in self._others(kind, collection))
        running = "status.phase!=Succeeded,status.phase!=Failed"
        for pod in self._others("Pod", "pods", fieldSelector=running):
            metadata, spec = pod["metadata"], pod["spec"]
            if self._is_among_ours(pod) or user_in(metadata["namespace"]):
                continue
            limits = (each["resources"].get("limits", {}) for each in spec["containers"])
            if any(limit.get(GPU, "0") != "0" for limit in limits):
                yield self._top_owner(pod), "holds GPUs outside the queue"
            elif metadata["namespace"] not in _CLUSTERS_OWN and any(
                volume.keys() & {"hostPath", "nfs"} for volume in spec.get("volumes", [])
            ):
                yield self._top_owner(pod), "mounts an NFS export or a folder of its node"

    def _top_owner(self, item: Object) -> Object:
        """A pod that has one would only be made anew."""
        namespace = item["metadata"]["namespace"]
        for owner in item["metadata"].get("ownerReferences", []):
            collection = f"{owner['apiVersion']}/{owner['kind'].lower()}s".removeprefix("v1/")
            if found := self._kube.find(path_of(collection, namespace, owner["name"])):
                return self._top_owner(found)
        return item

    def _bindings(self) -> Iterator[Change]:
        for kind in "RoleBinding", "ClusterRoleBinding":
            for binding in self._others(kind, f"{_RBAC}/{kind.lower()}s"):
                subjects, role = binding.get("subjects") or [], binding["roleRef"]["name"]
                if not (strangers := [s for s in subjects if self._is_let_in(s, binding)]):
                    continue
                effect = f"gives {', '.join(s['name'] for s in strangers)} the role {role}"
                if len(strangers) == len(subjects):
                    yield self._added(binding, effect)
                    continue
                rest = {"subjects": [subject for subject in subjects if subject not in strangers]}
                patch = kubectl(self._deployed, binding, "patch", "-p", json.dumps(rest))
                yield Change(resource_name(binding), "subjects", None, shown("", effect), (patch,))

    def _is_let_in(self, subject: Object, binding: Object) -> bool:
        name, home = subject["name"], subject.get("namespace")
        if name.startswith("system:serviceaccount") and ":" in name.removeprefix("system:"):
            home = name.split(":")[2]
        if self._is_among_ours(binding):
            # KubeRay makes one for a cluster of the administrator's that scales itself.
            owners = binding["metadata"].get("ownerReferences", [])
            return not any(owner["kind"] == "RayCluster" for owner in owners)
        if home in self._namespaces or not self._is_our_cluster:
            return home in self._namespaces
        role = binding["roleRef"]["name"]
        if name in _FOR_EVERYONE:
            return role not in _PUBLIC_ROLES
        if name == "system:serviceaccounts":
            return not (role.startswith("system:") and role.endswith("-discovery"))
        if home:
            return home not in _CLUSTERS_OWN or (home, role) == ("kube-system", "cluster-admin")
        return not name.startswith(("system:", "kubeadm:", "kube-apiserver-"))

    def _nodes(self) -> Iterator[Change]:
        machines = {step["values"]["NODE"] for step in self._deployed.outputs("NodeStep")}
        for node in self._others("Node", "nodes"):
            if (name := node["metadata"]["name"]) not in machines:
                yield self._added(node, "can be given jobs, with their secrets")
                continue
            for taint in blocking_taints(node):
                undo = kubectl(self._deployed, node, "taint", f"{taint}-")
                yield Change(f"machine/{name}", "Node taint", None, taint, (undo,))


def _key(item: Object) -> tuple[str, str | None, str]:
    return item["kind"], item["metadata"].get("namespace"), item["metadata"]["name"]


def _overlap(one: Object, other: Object) -> bool:
    paths = sorted(f"{nfs.get('path', '').rstrip('/')}/" for nfs in (one, other))
    return one.get("server") == other["server"] and paths[1].startswith(paths[0])

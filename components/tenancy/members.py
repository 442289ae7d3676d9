"""Who besides the administrator may reach the cluster: the lab's members, and a Prometheus."""

from collections.abc import Sequence

import pulumi

from zerolab.components.cluster.manifests import (
    Namespace,
    declare,
    manifest,
    role_binding,
    role_rules,
)
from zerolab.components.tenancy import job_rules
from zerolab.components.tenancy.file_pods import declare_secrets, file_pod
from zerolab.components.tenancy.folders import Folders
from zerolab.components.tenancy.policies import declare_policy
from zerolab.components.tenancy.training_space import declare_space
from zerolab.plan import published
from zerolab.plan.planner import Plan
from zerolab.plan.published import SCRAPER, member_account

_RBAC = "rbac.authorization.k8s.io/v1"
_MEMBER = "zerolab-member"
_READERS = "zerolab-readers"
_READ = "get list watch"
# No pod of their own, which would pass the queue, and no edit, with which a job could leave it.
_IN_THEIR_OWN = (
    ("ray.io", "rayjobs", f"{_READ} create delete"),
    ("batch", "jobs", f"{_READ} create delete"),
    ("ray.io", "rayclusters", _READ),
    ("kueue.x-k8s.io", "workloads localqueues", _READ),
    ("", "pods pods/log events", _READ),
    ("", "pods/exec pods/portforward", "get create"),
    ("", "configmaps", f"{_READ} create"),
    ("", "secrets", f"{_READ} create patch"),
)
_OF_THE_LAB = {
    "configmaps": [
        published.PRESETS_MAP,
        published.LIMITS_MAP,
        published.MAINTENANCE_MAP,
        published.QUEUE_MAP,
    ],
    "resourcequotas": [published.QUOTA],
}
_SCRAPER_RULES = (("", "pods", _READ), ("", "pods/proxy", "get"))


class MemberSpaces(pulumi.ComponentResource):
    """A namespace for each member, which they cannot use before `Members` lets them in."""

    namespaces: dict[str, Namespace]

    def __init__(
        self, name: str, plan: Plan, nfs_server: str, opts: pulumi.ResourceOptions | None = None
    ) -> None:
        super().__init__("zerolab:index:MemberSpaces", name, None, opts)
        self.namespaces = {
            user: declare_space(self, plan, nfs_server, user) for user in sorted(plan.lab.users)
        }
        self.register_outputs({})


class Members(pulumi.ComponentResource):
    """Their accounts are outside their namespaces, so that no pod can run as one of them."""

    def __init__(
        self,
        name: str,
        plan: Plan,
        system: Namespace,
        training: Namespace,
        spaces: MemberSpaces,
        kubeconfig: pulumi.Input[str],
        secrets: pulumi.Config,
        opts: pulumi.ResourceOptions,
    ) -> None:
        super().__init__("zerolab:index:Members", name, None, opts)
        users = sorted(plan.lab.users)
        # Also without members, since it notes that nothing on /shared was ever theirs.
        after_all = pulumi.ResourceOptions(parent=self, depends_on=opts.depends_on)
        self.folders = Folders(f"{name}-folders", users, kubeconfig, after_all)
        for account in (*map(member_account, users), SCRAPER):
            declare(self, manifest("v1", "ServiceAccount", account), system)

        scraping = f"zerolab-{SCRAPER}"
        declare(self, manifest(_RBAC, "ClusterRole", scraping, rules=role_rules(_SCRAPER_RULES)))
        for namespace in system, training, *spaces.namespaces.values():
            binding = f"{SCRAPER}-in-{namespace.name}"
            declare(self, role_binding(binding, "ClusterRole", scraping, [SCRAPER]), namespace)

        needs = [self.folders, *self._rules(plan, training)] if users else []
        for user, namespace in spaces.namespaces.items():
            declare_secrets(self, namespace, secrets, plan.lab.users[user].secrets)
            declare(self, file_pod(plan, user), namespace, depends_on=[self.folders])
            rights = role_binding(_MEMBER, "ClusterRole", _MEMBER, [member_account(user)])
            declare(self, rights, namespace, depends_on=needs)
        self.register_outputs({})

    def _rules(self, plan: Plan, training: Namespace) -> Sequence[pulumi.Resource]:
        rules = [
            {"apiGroups": [""], "resources": [kind], "resourceNames": names, "verbs": ["get"]}
            for kind, names in _OF_THE_LAB.items()
        ]
        accounts = list(map(member_account, sorted(plan.lab.users)))
        return [
            declare(self, manifest(_RBAC, "Role", _READERS, rules=rules), training),
            declare(self, role_binding(_READERS, "Role", _READERS, accounts), training),
            declare(self, manifest(_RBAC, "ClusterRole", _MEMBER, rules=role_rules(_IN_THEIR_OWN))),
            *(declare_policy(self, policy) for policy in job_rules.for_members(plan)),
        ]

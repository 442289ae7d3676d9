"""Who besides the administrator may reach the cluster: the lab's members, and a Prometheus."""

import pulumi

from zerolab.components.cluster.manifests import (
    Namespace,
    declare,
    manifest,
    role_binding,
    role_rules,
)
from zerolab.components.tenancy import job_rules
from zerolab.components.tenancy.policies import declare_policy
from zerolab.plan.planner import Plan
from zerolab.plan.published import SCRAPER, member_account

_RBAC = "rbac.authorization.k8s.io/v1"
_MEMBERS = "zerolab-members"
_READ = "get list watch"
# No pod of their own, which would pass the queue, and no edit, with which a job could leave it.
_MEMBERS_RULES = (
    ("ray.io", "rayjobs", f"{_READ} create delete"),
    ("batch", "jobs", f"{_READ} create delete"),
    ("ray.io", "rayclusters", _READ),
    ("kueue.x-k8s.io", "workloads localqueues", _READ),
    ("", "pods pods/log events resourcequotas", _READ),
    ("", "pods/exec pods/portforward", "get create"),
    ("", "configmaps", f"{_READ} create"),
)
_SCRAPER_RULES = (("", "pods", _READ), ("", "pods/proxy", "get"))


class Members(pulumi.ComponentResource):
    """Their accounts are outside `ai-training`, so that no pod there can run as one of them."""

    def __init__(
        self,
        name: str,
        plan: Plan,
        system: Namespace,
        training: Namespace,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        super().__init__("zerolab:index:Members", name, None, opts)
        accounts = list(map(member_account, sorted(plan.lab.users)))
        for account in (*accounts, SCRAPER):
            declare(self, manifest("v1", "ServiceAccount", account), system)

        scraping = f"zerolab-{SCRAPER}"
        declare(self, manifest(_RBAC, "ClusterRole", scraping, rules=role_rules(_SCRAPER_RULES)))
        for namespace in system, training:
            binding = f"{SCRAPER}-in-{namespace.name}"
            declare(self, role_binding(binding, "ClusterRole", scraping, [SCRAPER]), namespace)

        if accounts:
            policies = [declare_policy(self, policy) for policy in job_rules.for_members(plan)]
            role = manifest(_RBAC, "Role", _MEMBERS, rules=role_rules(_MEMBERS_RULES))
            declare(self, role, training)
            rights = role_binding(_MEMBERS, "Role", _MEMBERS, accounts)
            declare(self, rights, training, depends_on=policies)
        self.register_outputs({})

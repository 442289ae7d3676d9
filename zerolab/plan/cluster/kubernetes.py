"""Which Kubernetes a lab gets, and to which one it may move."""

from dataclasses import dataclass
from datetime import date

from zerolab import versions
from zerolab.errors import ZerolabError
from zerolab.lab.problems import either
from zerolab.lab.schema import Lab
from zerolab.plan.findings import Findings

_WARN_DAYS = 60


@dataclass(frozen=True)
class KubernetesPlan:
    asked: str
    """The lab file's: a minor version, a patch release, or empty."""
    for_new_lab: str

    def for_lab_with(self, deployed: str | None) -> str:
        """The version that `pulumi up` deploys. Raises if kubeadm cannot upgrade to it."""
        if deployed is None:
            return self.for_new_lab
        if self.asked in ("", minor_of(deployed)):
            return deployed
        old, new = _numbers(deployed), _numbers(self.for_new_lab)
        if new < old:
            raise ZerolabError(
                f"kubernetes: the cluster has {deployed}, and cannot go back to {self.asked}",
                "remove the key. Or rebuild the cluster: `pulumi destroy --exclude-protected` "
                "keeps /shared, and `pulumi up` then deploys the older version",
            )
        if new[1] > old[1] + 1:
            steps = [*(f"1.{minor}" for minor in range(old[1] + 1, new[1])), self.asked]
            raise ZerolabError(
                f"kubernetes: the cluster has {deployed}, and cannot skip to {self.asked}",
                "; then ".join(f"set kubernetes: {step} and run `pulumi up`" for step in steps),
            )
        return self.for_new_lab


def plan_kubernetes(lab: Lab, source: str, findings: Findings) -> KubernetesPlan | None:
    """None for a cluster that is not ours."""
    asked, known = lab.kubernetes or "", versions.KUBERNETES_MINORS
    if source == "kubeconfig":
        return None
    if asked and minor_of(asked) not in known:
        message = f"this release of zerolab does not deploy {asked}"
        findings.problem("kubernetes", message, f"use {either(list(known))}, or remove the key")
        asked = ""
    if not asked:
        default = versions.SANDBOX_KUBERNETES if source == "sandbox" else versions.KUBERNETES
        return KubernetesPlan("", default)
    newest = known[minor_of(asked)].newest
    if asked == minor_of(asked):
        return KubernetesPlan(asked, newest)
    if _numbers(asked) > _numbers(newest):
        findings.notes.append(
            f"kubernetes: {asked} is newer than {newest}, the last that this zerolab knows. "
            "If it has not been published, `pulumi up` stops before it changes the cluster."
        )
    return KubernetesPlan(asked, asked)


def minor_of(version: str) -> str:
    return ".".join(version.split(".")[:2])


def support_ends(version: str) -> date:
    return versions.KUBERNETES_MINORS[minor_of(version)].support_ends


def is_upgrade_due(version: str) -> bool:
    return (support_ends(version) - date.today()).days <= _WARN_DAYS


def with_end_of_support(version: str) -> str:
    end = support_ends(version)
    ends = "ended" if end < date.today() else "ends"
    return f"Kubernetes {version}, whose support {ends} on {end}"


def describe_support(version: str) -> str:
    """Of a deployed lab, with the way to upgrade it when that is due."""
    text, following = with_end_of_support(version), f"1.{_numbers(version)[1] + 1}"
    if not is_upgrade_due(version):
        return text
    if following in versions.KUBERNETES_MINORS:
        return f"{text}; `kubernetes: {following}` in the lab file upgrades it"
    return f"{text}; a newer zerolab can upgrade it"


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))

"""How a check ends when it does not simply pass or fail, and the fixes that many share."""

from zerolab.errors import ZerolabError
from zerolab.kube import Kube, path_of
from zerolab.plan.published import SYSTEM_NAMESPACE

# Pulumi alone does not take back what someone has added.
REPAIR = "run `zerolab drift STACK`, and the commands that it prints"


class SkippedError(ZerolabError):
    """The check does not apply, or would disturb a run."""


class WeakError(ZerolabError):
    """The lab works, but lacks a protection that zerolab cannot give it."""


def require_ready(kube: Kube, deployment: str) -> None:
    live = kube.find(path_of("apps/v1/deployments", SYSTEM_NAMESPACE, deployment))
    if not (live and live["status"].get("readyReplicas")):
        logs = f"kubectl -n {SYSTEM_NAMESPACE} logs deployment/{deployment}"
        raise ZerolabError(
            f"{deployment} is not running", f"{REPAIR}; if it is clean, see `{logs}`"
        )

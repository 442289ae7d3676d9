"""Takes the jobs off a node before `pulumi up` reboots or upgrades it, and lets them back after.

Such steps come before the one that yields the stack's kubeconfig, so they fetch their own from the
control plane. If that fails they go on with a warning: a dead cluster must not block its repair.
The state names the two providers by their module and class, so neither may move.
"""

import contextlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pulumi
import tenacity
import yaml
from pulumi import dynamic

from zerolab.components.plain_errors import warn
from zerolab.components.remote.ssh import SCRIPTS, Target, run_script
from zerolab.components.remote.tunnel import through_jump_host
from zerolab.errors import ZerolabError
from zerolab.plan.planner import Plan

if TYPE_CHECKING:
    from zerolab.kube import Kube

Scope = dict[str, Any]
"""The nodes to drain, the reason under which they are marked, and the way to the control plane."""

_RESTART = "restart"
_API_START_S = 300


@dataclass(frozen=True)
class Drains:
    plan: Plan
    connection: Mapping[str, pulumi.Input[Any]]
    """To the control plane. Without its host key, which is known only after its VM's update."""
    private_key: pulumi.Input[str] | None
    api_url: str

    def of_all(self, reason: str) -> Scope:
        return self._scope([n.name for n in self.plan.nodes.values() if n.training], reason)

    def of_node(self, name: str, reason: str) -> Scope:
        return self._scope([name] if self.plan.nodes[name].training else [], reason)

    def of_reboot(self, name: str, reason: str = _RESTART) -> Scope:
        """Every job needs the machine with /shared."""
        return self.of_all(reason) if name == self.plan.storage.node else self.of_node(name, reason)

    def _scope(self, nodes: list[str], reason: str) -> Scope:
        return {
            "nodes": nodes,
            "reason": f"pulumi.{reason}",
            "connection": dict(self.connection),
            "private_key": self.private_key and pulumi.Output.secret(self.private_key),
            "api_url": self.api_url,
        }


def _read_kubeconfig(target: Target, earlier_key: str | None) -> str:
    """A VM accepts a new SSH key only after the restart for it."""
    script = (SCRIPTS / "admin-kubeconfig.sh").read_text("utf-8")
    try:
        return run_script(target, script, "check", {})[0]
    except ZerolabError:
        if earlier_key in (None, target.private_key):
            raise
        return _read_kubeconfig(replace(target, private_key=earlier_key), None)


def _connect(scope: Scope) -> "Kube | None":
    """None if there is no cluster yet. Raises unless its API server answers."""
    from zerolab.kube import Kube, path_of

    target = Target(**scope["connection"], private_key=scope.get("private_key"))
    printed = _read_kubeconfig(target, scope.get("earlier_key"))
    if "apiVersion:" not in printed:
        return None
    # Only the certificates are taken from a host that is not pinned. A kubeconfig can run commands.
    found = yaml.safe_load(printed[printed.index("apiVersion:") :])
    authority = "certificate-authority-data"
    cluster = {"server": scope["api_url"], authority: found["clusters"][0]["cluster"][authority]}
    keys = ("client-certificate-data", "client-key-data")
    config = {
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": {key: found["users"][0]["user"][key] for key in keys}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "current-context": "lab",
    }
    text = yaml.safe_dump(config)
    if target.jump_host:
        text = through_jump_host(text, target.jump_host, target.host)
    (kube := Kube(text)).call("GET", path_of("nodes"), limit="1")
    return kube


def _retrying(seconds: float) -> tenacity.Retrying:
    """The same deploy may restart the control plane at any moment."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(ZerolabError),
        stop=tenacity.stop_after_delay(seconds),
        wait=tenacity.wait_fixed(3),
        reraise=True,
    )


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def name_jobs_at_risk(scope: Scope) -> None:
    from zerolab.jobs.backends.cluster.drain import jobs_at_risk

    with contextlib.suppress(ZerolabError):
        kube = _connect(scope) if scope["nodes"] else None
        for line in jobs_at_risk(kube, scope["nodes"]) if kube else ():
            warn(line)


def drain(scope: Scope) -> bool:
    """Returns whether any node may have been marked."""
    from zerolab.jobs.backends.cluster.drain import Drain

    kube = None
    try:
        if scope["nodes"] and (kube := _retrying(_API_START_S)(_connect, scope)):
            Drain(kube, scope["nodes"], scope["reason"], _say).now()
    except ZerolabError as error:
        warn(f"going on without draining {', '.join(scope['nodes'])}: {error.message}")
    return bool(kube)


def resume(scope: Scope, patient: bool) -> None:
    """`patient` waits for an API server that has been restarted."""
    from zerolab.jobs.backends.cluster.maintenance import end_maintenance

    def end() -> None:
        if scope["nodes"] and (kube := _connect(scope)):
            end_maintenance(kube, scope["reason"])

    try:
        _retrying(_API_START_S if patient else 0)(end)
    except ZerolabError as error:
        if patient:
            nodes = ", ".join(scope["nodes"])
            warn(f"{nodes} may still be in maintenance ({error.message}); see `zerolab status`")


def _with_earlier_key(olds: Scope, news: Scope) -> Scope:
    earlier_key = olds.get("scope", {}).get("private_key")
    return {**news, "scope": {**news["scope"], "earlier_key": earlier_key}}


class _RestartProvider(dynamic.ResourceProvider):
    """`restarts` says why VMs will be restarted, and is empty in the deploy after that."""

    serialize_as_secret_always = False  # it has no fields

    def create(self, props: Scope) -> dynamic.CreateResult:
        self._act(props)
        return dynamic.CreateResult("restart", props)

    def update(self, _id: str, _olds: Scope, _news: Scope) -> dynamic.UpdateResult:
        self._act(_with_earlier_key(_olds, _news))
        return dynamic.UpdateResult(_news)

    def diff(self, _id: str, _olds: Scope, _news: Scope) -> dynamic.DiffResult:
        # `boots` still differs if the deploy that made the restart was interrupted after it.
        changes = _news.get("restarts") or _olds.get("boots") != _news.get("boots")
        return dynamic.DiffResult(changes=bool(changes))

    def _act(self, props: Scope) -> None:
        raise NotImplementedError


class DrainProvider(_RestartProvider):
    def check(self, _olds: Scope, _news: Scope) -> dynamic.CheckResult:
        if _news.get("restarts"):
            name_jobs_at_risk(_with_earlier_key(_olds, _news)["scope"])
        return dynamic.CheckResult(_news, [])

    def _act(self, props: Scope) -> None:
        if props.get("restarts"):
            drain(props["scope"])


class ResumeProvider(_RestartProvider):
    def _act(self, props: Scope) -> None:
        resume(props["scope"], patient=True)


@dataclass(frozen=True)
class Restart:
    why: str
    """Empty unless this deploy restarts the VM."""
    boot: list[pulumi.Input[str]]
    """All that the VM is restarted for."""


_SECRET = pulumi.ResourceOptions(additional_secret_outputs=["scope"])


class DrainBeforeRestart(dynamic.Resource, module="zerolab", name="DrainBeforeRestart"):
    def __init__(self, name: str, scope: Scope, why: str, opts: pulumi.ResourceOptions) -> None:
        props = {"scope": scope, "restarts": why}
        super().__init__(DrainProvider(), name, props, opts.merge(_SECRET))


class ResumeAfterRestarts(dynamic.Resource, module="zerolab", name="ResumeAfterRestarts"):
    def __init__(
        self,
        name: str,
        drains: Drains,
        restarts: Mapping[str, Restart],
        opts: pulumi.ResourceOptions,
    ) -> None:
        props = {
            "scope": drains.of_all(_RESTART),
            "restarts": [node for node, restart in restarts.items() if restart.why],
            "boots": {node: restart.boot for node, restart in restarts.items()},
        }
        super().__init__(ResumeProvider(), name, props, opts.merge(_SECRET))

"""The members' folders on /shared, as a resource that follows the list of members.

The state names `FoldersProvider` by its module and class, so neither may move.
"""

import contextlib
import sys
from typing import Any

import pulumi
from pulumi import dynamic

from zerolab.components.plain_errors import plain_errors, warn
from zerolab.errors import ZerolabError

Properties = dict[str, Any]


def _leaving(olds: Properties, news: Properties) -> list[str]:
    return sorted(set(olds.get("members", [])) - set(news["members"]))


class FoldersProvider(dynamic.ResourceProvider):
    serialize_as_secret_always = False  # it has no fields

    def check(self, _olds: Properties, _news: Properties) -> dynamic.CheckResult:
        # A preview may not know the kubeconfig yet.
        known = (each.get("kubeconfig") for each in (_news, _olds))
        kubeconfig = next((text for text in known if isinstance(text, str)), None)
        if _olds.get("members") != _news["members"] and kubeconfig:
            from zerolab.jobs.backends.cluster.membership import what_will_happen
            from zerolab.kube import Kube

            with contextlib.suppress(ZerolabError):
                for line in what_will_happen(Kube(kubeconfig), _leaving(_olds, _news)):
                    warn(line)
        return dynamic.CheckResult(_news, [])

    def diff(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.DiffResult:
        return dynamic.DiffResult(changes=_olds["members"] != _news["members"])

    def create(self, props: Properties) -> dynamic.CreateResult:
        return dynamic.CreateResult("folders", self._apply({}, props))

    def update(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.UpdateResult:
        return dynamic.UpdateResult(self._apply(_olds, _news))

    @plain_errors
    def _apply(self, olds: Properties, news: Properties) -> Properties:
        from zerolab.jobs.backends.cluster.membership import arrange
        from zerolab.kube import Kube

        def say(text: str) -> None:
            print(text, file=sys.stderr, flush=True)

        arrange(Kube(news["kubeconfig"]), news["members"], _leaving(olds, news), say)
        return news


class Folders(dynamic.Resource, module="zerolab", name="Folders"):
    """Deleting it leaves every file."""

    def __init__(
        self,
        name: str,
        members: list[str],
        kubeconfig: pulumi.Input[str],
        opts: pulumi.ResourceOptions,
    ) -> None:
        props = {"members": members, "kubeconfig": pulumi.Output.secret(kubeconfig)}
        secret = pulumi.ResourceOptions(additional_secret_outputs=["kubeconfig"])
        super().__init__(FoldersProvider(), name, props, opts.merge(secret))

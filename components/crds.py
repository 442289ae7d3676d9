"""An operator's CRDs as one resource, of which Pulumi's state holds only checksums and generations.

As ordinary resources KubeRay's 4 MB would take a no-change preview from 3 s to 31 s.
The state names `CrdsProvider` by its module and class, so neither may move.
"""

import json
import time
import zlib
from typing import TYPE_CHECKING, Any

import pulumi
import yaml
from pulumi import dynamic

from zerolab.addons import ADD_ONS, KUBERAY, KUEUE, AddOn
from zerolab.components.plain_errors import plain_errors
from zerolab.errors import UnreachableError, ZerolabError
from zerolab.plan.published import SYSTEM_NAMESPACE

if TYPE_CHECKING:
    from zerolab.kube import Kube

_PATH = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_ESTABLISH_S = 60
_MANAGER = "zerolab"
KUEUE_WEBHOOKS = "kueue-webhook-service"

Properties = dict[str, Any]


def _connect(props: Properties) -> "Kube":
    from zerolab.kube import Kube  # slow to import, and a preview has no need of it

    return Kube(props["kubeconfig"])


def _generation(crd: Properties) -> int:
    """Kueue's own certificate counts as an edit of its CRDs, so theirs is a digest of the rest."""
    if not crd["metadata"]["name"].endswith(".kueue.x-k8s.io"):
        return int(crd["metadata"]["generation"])
    spec = {key: value for key, value in crd["spec"].items() if key != "conversion"}
    return zlib.crc32(json.dumps(spec, sort_keys=True).encode())


def changed_crds(kube: "Kube", props: Properties) -> list[tuple[str, int, int | None]]:
    """Each with its generation after the deploy, and now. None if it was deleted."""
    found = []
    for name, generation in props["generations"].items():
        live = kube.find(f"{_PATH}/{name}")
        found.append((name, int(generation), _generation(live) if live else None))
    return [entry for entry in found if entry[1] != entry[2]]


def _for_kueue(kube: "Kube", crd: Properties) -> Properties:
    """With only the version that is stored, so that no object ever needs Kueue to be read."""
    name = crd["metadata"]["name"]
    live = kube.find(f"{_PATH}/{name}")
    if live and all(f["manager"] != _MANAGER for f in live["metadata"].get("managedFields", [])):
        raise ZerolabError(
            f"the cluster has a Kueue of its own, whose {name} this would replace",
            "set `queue: false` in the lab file, or remove that Kueue with its CRDs",
        )
    service = {"name": KUEUE_WEBHOOKS, "namespace": SYSTEM_NAMESPACE, "path": "/convert"}
    webhook = {"clientConfig": {"service": service}, "conversionReviewVersions": ["v1"]}
    spec = {
        "versions": [version for version in crd["spec"]["versions"] if version["storage"]],
        # It is never called. Kueue does not start without a place here for its certificate.
        "conversion": {"strategy": "Webhook", "webhook": webhook},
    }
    return {**crd, "spec": crd["spec"] | spec}


class CrdsProvider(dynamic.ResourceProvider):
    serialize_as_secret_always = False  # it has no fields

    def create(self, props: Properties) -> dynamic.CreateResult:
        return dynamic.CreateResult("crds", self._apply(props))

    def update(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.UpdateResult:
        return dynamic.UpdateResult(self._apply(_news))

    def diff(self, _id: str, _olds: Properties, _news: Properties) -> dynamic.DiffResult:
        keys = ("kubeconfig", "checksums", "drift")
        return dynamic.DiffResult(changes=any(_olds.get(key) != _news.get(key) for key in keys))

    @plain_errors
    def read(self, id_: str, props: Properties) -> dynamic.ReadResult:
        outs = {key: value for key, value in props.items() if key != "drift"}
        if changed := changed_crds(_connect(props), props):
            outs["drift"] = ", ".join(name for name, *_ in changed)
        inputs = {key: value for key, value in outs.items() if key != "generations"}
        return dynamic.ReadResult(id_, outs, inputs=inputs)

    def delete(self, _id: str, _props: Properties) -> None:
        """Leaves them: deleting a CRD deletes its objects in every namespace, ours or not."""

    @plain_errors
    def _apply(self, props: Properties) -> Properties:
        from zerolab.kube import condition

        kube = _connect(props)
        generations = {}
        addon = ADD_ONS[props.get("operator", KUBERAY.project)]
        for file in addon.crd_files():
            crd = yaml.load(file.read_bytes(), yaml.CSafeLoader)
            crd = _for_kueue(kube, crd) if addon is KUEUE else crd
            path = f"{_PATH}/{crd['metadata']['name']}"
            live = kube.call("PATCH", path, crd, fieldManager=_MANAGER, force="true")
            deadline = time.monotonic() + _ESTABLISH_S
            while condition(live, "Established").get("status") != "True":
                if time.monotonic() > deadline:
                    raise UnreachableError(
                        f"{file.name} was not established", "run `pulumi up` again"
                    )
                time.sleep(0.2)
                live = kube.call("GET", path)
            generations[crd["metadata"]["name"]] = _generation(live)
        return {**props, "generations": generations}


class Crds(dynamic.Resource, module="zerolab", name="Crds"):
    def __init__(
        self, name: str, addon: AddOn, kubeconfig: pulumi.Input[str], parent: pulumi.Resource
    ) -> None:
        props: Properties = {
            "kubeconfig": pulumi.Output.secret(kubeconfig),
            "checksums": addon.crd_checksums,
            "generations": None,
        }
        if addon is not KUBERAY:  # whose state names no operator
            props["operator"] = addon.project
        opts = pulumi.ResourceOptions(parent=parent, additional_secret_outputs=["kubeconfig"])
        super().__init__(CrdsProvider(), name, props, opts)

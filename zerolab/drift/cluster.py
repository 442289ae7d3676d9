"""What the stack owns in Kubernetes."""

import json
import re
from collections.abc import Iterator
from multiprocessing.pool import ThreadPool
from typing import Any

from zerolab.components.crds import changed_crds
from zerolab.drift.additions import Additions
from zerolab.drift.kubectl import kubectl, resource_name
from zerolab.drift.objects import Edit, edits, json_patch
from zerolab.drift.report import FULL_PERCENT, Change, Command, Report
from zerolab.drift.state import Deployed
from zerolab.drift.texts import HIDDEN, leaves
from zerolab.kube import ApiError, Kube, Object, is_ready, path_of
from zerolab.lab.stack import SHARED
from zerolab.plan.published import APP_LABEL, FILES_POD, FILLED_ANNOTATION, NAMESPACE

_AT_ONCE = 4
_INVALID = 422
_CONFLICT = 409
_TRIES = 10


def check_cluster(deployed: Deployed, report: Report) -> None:
    kube = Kube(deployed.kubeconfig)
    crds = (found for props in deployed.outputs("Crds") for found in changed_crds(kube, props))
    for name, expected, actual in crds:
        report.changes.append(
            Change(f"CustomResourceDefinition/{name}", "generation", str(expected), _text(actual))
        )
    manifests = map(_without_nulls, deployed.objects)
    with ThreadPool(_AT_ONCE) as pool:
        for found in pool.imap(lambda each: list(_changes(kube, deployed, each)), manifests):
            report.changes += found
    report.changes += Additions(kube, deployed).changes()
    if deployed.lab.storage.nfs:
        report.warnings += _space(kube)


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _changes(kube: Kube, deployed: Deployed, manifest: Object) -> Iterator[Change]:
    metadata, resource, path = manifest["metadata"], resource_name(manifest), _path(manifest)
    if not (live := kube.find(path)):
        yield Change(resource, "exists", "true", "false")
        return
    if "deletionTimestamp" in live["metadata"]:
        caution = f"{resource} goes only when no pod uses it; check again after that"
        yield Change(resource, "exists", "true", "being deleted", caution=caution)
        return
    if FILLED_ANNOTATION in metadata.get("annotations", {}):
        live.pop("data", None)
    try:
        rendered = _rendered(kube, path, manifest, live)
    except ApiError as error:
        if error.status != _INVALID:
            raise
        # It was made anew, with another value in a field that cannot be edited.
        for edit in edits(manifest, manifest, live):
            if edit.expected is not None or edit.field == "immutable":
                yield from _as_changes(resource, edit, (kubectl(deployed, manifest, "delete"),))
        return
    found = edits(manifest, rendered, live)
    if live.get("status", {}).get("phase") == "Released":
        # A volume whose claim was deleted takes no other.
        found.append(Edit("claimRef", "/spec/claimRef", None, "a deleted claim", False))
    patch = kubectl(deployed, manifest, "patch", "--type=json", "-p", json.dumps(json_patch(found)))
    for edit in found:
        yield from _as_changes(resource, edit, () if edit.seen_by_pulumi else (patch,))


def _rendered(kube: Kube, path: str, manifest: Object, live: Object) -> Object:
    """A dry run stores nothing. It gives the manifest the defaults that the live object has."""
    # Some kinds are replaced only by naming their version, which a busy queue keeps changing.
    for tries_left in reversed(range(_TRIES)):
        metadata = {**manifest["metadata"], "resourceVersion": live["metadata"]["resourceVersion"]}
        try:
            return kube.call("PUT", path, {**manifest, "metadata": metadata}, dryRun="All")
        except ApiError as error:
            if error.status != _CONFLICT or not tries_left:
                raise
        live = kube.call("GET", path)
    raise AssertionError


def _as_changes(resource: str, edit: Edit, commands: tuple[Command, ...]) -> Iterator[Change]:
    if resource.startswith("Secret/") and not edit.pointer.startswith("/metadata/"):
        values = (edit.expected and HIDDEN, edit.actual and f"another value {HIDDEN}")
        yield Change(resource, edit.field, *values, commands)
        return
    for difference in leaves(edit.field, edit.expected, edit.actual):
        yield Change(resource, *difference, commands)


def _path(manifest: Object) -> str:
    kind, version, metadata = manifest["kind"].lower(), manifest["apiVersion"], manifest["metadata"]
    plural = re.sub(r"y$", "ie", re.sub(r"s$", "se", kind)) + "s"
    resource = plural if version == "v1" else f"{version}/{plural}"
    return path_of(resource, metadata.get("namespace"), metadata["name"])


def _space(kube: Kube) -> Iterator[Change]:
    """Of an NFS server that is not one of the lab's machines."""
    pods = kube.items(path_of("pods", NAMESPACE), f"{APP_LABEL}={FILES_POD}")
    used = "not measured, since its pod is not running"
    if pod := next(filter(is_ready, pods), None):
        command = ["df", "--output=pcent", SHARED]
        with kube.execute(NAMESPACE, pod["metadata"]["name"], command) as process:
            succeeded, printed = process.finish()
        if succeeded and int(printed.split()[-1].rstrip("%")) <= FULL_PERCENT:
            return
        used = f"{printed.split()[-1]} used" if succeeded else printed
    yield Change("storage", f"space in {SHARED}", f"at most {FULL_PERCENT}% used", used)

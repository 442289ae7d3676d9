"""The Kubernetes API, from inside a pod."""

import calendar
import json
import os
import re
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

Object = dict[str, Any]
Patch = tuple[str, Object]
"""The path of an object or of its status, and what to merge into it."""

GPU = "nvidia.com/gpu"
COLLECTIONS = {
    "RayJob": "/apis/ray.io/v1/{}rayjobs",
    "Job": "/apis/batch/v1/{}jobs",
    "Workload": "/apis/kueue.x-k8s.io/v1beta2/{}workloads",
    "ClusterQueue": "/apis/kueue.x-k8s.io/v1beta2/{}clusterqueues",
    "Cohort": "/apis/kueue.x-k8s.io/v1beta2/{}cohorts",
    "Pod": "/api/v1/{}pods",
    "Node": "/api/v1/{}nodes",
}
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_STAMP = "%Y-%m-%dT%H:%M:%SZ"
_WATCH_S = 240
_FACTORS = {"": 1, "n": 1e-9, "u": 1e-6, "m": 1e-3, "k": 1e3}
_FACTORS |= {unit: 1000**n for n, unit in enumerate("KMGTPE", 1)}
_FACTORS |= {f"{unit}i": 1024**n for n, unit in enumerate("KMGTPE", 1)}


def _open(path: str, change: Object | None = None, timeout_s: int = 30) -> HTTPResponse:
    host, port = (os.environ[f"KUBERNETES_SERVICE_{part}"] for part in ("HOST", "PORT"))
    request = urllib.request.Request(
        f"https://{f'[{host}]' if ':' in host else host}:{port}{path}",
        method="PATCH" if change else "GET",
        data=json.dumps(change).encode() if change else None,
        headers={
            "Authorization": f"Bearer {(_ACCOUNT / 'token').read_text()}",
            "Content-Type": "application/merge-patch+json",
        },
    )
    trust = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
    response: HTTPResponse = urllib.request.urlopen(request, timeout=timeout_s, context=trust)
    return response


def call(path: str, change: Object | None = None) -> Object:
    with _open(path, change) as response:
        return dict(json.load(response))


def path_of(kind: str, item: Object) -> str:
    metadata = item["metadata"]
    collection = COLLECTIONS[kind].format(f"namespaces/{metadata['namespace']}/")
    return f"{collection}/{metadata['name']}"


def kind_of(job: Object) -> str:
    return "Job" if "template" in job.get("spec", {}) else "RayJob"


def labels_of(item: Object) -> dict[str, str]:
    return dict(item["metadata"].get("labels", {}))


def condition(item: Object, kind: str) -> Object:
    conditions = item.get("status", {}).get("conditions") or []
    return next((each for each in conditions if each["type"] == kind), {})


def only(content: Object, *keys: str) -> Object:
    return {key: content[key] for key in keys if key in content}


def amount(quantity: object) -> float:
    parts = re.fullmatch(r"([-+\d.]+(?:[eE][-+]?\d+)?)([a-zA-Z]*)", str(quantity))
    assert parts, quantity
    return float(parts[1]) * _FACTORS[parts[2]]


def requests_of(pod: Object) -> dict[str, float]:
    """Of a pod's spec, as Kubernetes and Kueue add them up."""

    def of(container: Object, key: str) -> float:
        resources = container.get("resources", {})
        return amount((resources.get("limits", {}) | resources.get("requests", {})).get(key, 0))

    first = pod.get("initContainers", [])
    lasting = [*pod["containers"], *(c for c in first if c.get("restartPolicy") == "Always")]
    return {
        key: max([sum(of(c, key) for c in lasting), *(of(c, key) for c in first)])
        for key in ("cpu", "memory", GPU)
    } | {"pods": 1}


def seconds(stamp: str) -> float:
    return calendar.timegm(time.strptime(stamp, _STAMP))


def stamp_of(at: float) -> str:
    return time.strftime(_STAMP, time.gmtime(at))


class Watch:
    """The objects of a kind, kept current by a thread. `trim` leaves what is worth its memory."""

    def __init__(
        self,
        kind: str,
        changed: threading.Event,
        selector: str = "",
        trim: Callable[[Object], Object] = dict,
        on_deleted: Callable[[Object], object] = len,
    ) -> None:
        self._path, self._selector = COLLECTIONS[kind].format(""), {"labelSelector": selector}
        self._changed, self._trim, self._on_deleted = changed, trim, on_deleted
        self._by_uid: dict[str, Object] = {}
        self.is_current = False
        threading.Thread(target=self._follow, daemon=True).start()

    def items(self) -> list[Object]:
        return list(self._by_uid.values())

    def _follow(self) -> None:
        while True:
            try:
                version: str | None = self._list()
                while version:
                    version = self._watch(version)
            except (OSError, HTTPException, ValueError) as error:
                self.is_current = False
                print(f"will list {self._path} again: {error}")
                time.sleep(2)

    def _list(self) -> str:
        found: dict[str, Object] = {}
        more = {"limit": "100"}
        while True:
            page = call(f"{self._path}?{urlencode(self._selector | more)}")
            found |= {item["metadata"]["uid"]: self._trim(item) for item in page["items"]}
            if not page["metadata"].get("continue"):
                self._by_uid, self.is_current = found, True
                self._changed.set()
                return str(page["metadata"]["resourceVersion"])
            more["continue"] = page["metadata"]["continue"]

    def _watch(self, version: str) -> str | None:
        """Returns the version to go on from, or None if the server has forgotten it."""
        query = {"watch": "1", "resourceVersion": version, "allowWatchBookmarks": "true"}
        path = f"{self._path}?timeoutSeconds={_WATCH_S}&{urlencode(self._selector | query)}"
        with _open(path, timeout_s=_WATCH_S + 30) as lines:
            for event in map(json.loads, lines):
                if event["type"] == "ERROR":
                    return None
                item = event["object"]
                version = item["metadata"]["resourceVersion"]
                if event["type"] == "DELETED":
                    self._on_deleted(self._trim(item))
                    self._by_uid.pop(item["metadata"]["uid"], None)
                elif event["type"] != "BOOKMARK":
                    self._by_uid[item["metadata"]["uid"]] = self._trim(item)
                self._changed.set()
        return version

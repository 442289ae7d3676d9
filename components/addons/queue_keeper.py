"""Runs in a pod, as `python -c`, beside Kueue. Standard library only.

It tells members what is in the queue, since they cannot read each other's jobs. And it ends jobs
that would block the queue: Kueue gives its quota to a RayJob that KubeRay has found invalid, and
keeps a job that is too large at the head of the line.
"""

import json
import os
import re
import ssl
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Object = dict[str, Any]
Patch = tuple[str, Object]
"""The path of an object or of its status, and what to merge into it."""

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# Kueue may say the same while it starts, or while `pulumi up` changes the queues.
PATIENCE_S = 60
POLL_S = 3
NEVER = re.compile(r"> maximum capacity|unavailable in ClusterQueue|LocalQueue \S+ doesn't exist")
NEVER_STARTS = "zerolab.io/never-starts"
ENDED = ("Complete", "Failed")
COLLECTIONS = {
    "RayJob": "/apis/ray.io/v1/namespaces/{}/rayjobs",
    "Job": "/apis/batch/v1/namespaces/{}/jobs",
    "Workload": "/apis/kueue.x-k8s.io/v1beta2/namespaces/{}/workloads",
}
# A ConfigMap holds 1 MiB.
MOST_LISTED = 400


def call(path: str, change: Object | None = None) -> Object:
    host, port = (os.environ[f"KUBERNETES_SERVICE_{part}"] for part in ("HOST", "PORT"))
    request = urllib.request.Request(
        f"https://{f'[{host}]' if ':' in host else host}:{port}{path}",
        method="PATCH" if change else "GET",
        data=json.dumps(change).encode() if change else None,
        headers={
            "Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}",
            "Content-Type": "application/merge-patch+json",
        },
    )
    trust = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
    with urllib.request.urlopen(request, timeout=30, context=trust) as response:
        return dict(json.load(response))


def path_of(kind: str, item: Object) -> str:
    metadata = item["metadata"]
    return f"{COLLECTIONS[kind].format(metadata['namespace'])}/{metadata['name']}"


def only(content: Object, *keys: str) -> Object:
    return {key: content[key] for key in keys if key in content}


def for_members(workload: Object, job: Object) -> Object:
    """Names, amounts and states. A pod's command or variables may be private."""
    metadata, status = job["metadata"], workload.get("status", {})
    labels = metadata.get("labels", {})
    ours = {k: v for k, v in labels.items() if k.startswith(("zerolab.io/", "kueue.x-k8s.io/"))}
    held = dict.fromkeys(only(metadata.get("annotations", {}), "zerolab.io/held"), "true")
    gpus = (
        pods["count"] * int(limit)
        for pods in workload["spec"]["podSets"]
        for container in pods["template"]["spec"]["containers"]
        if (
            limit := container.get("resources", {}).get("limits", {}).get("nvidia.com/gpu", "0")
        ).isdecimal()
    )
    reserved = [c for c in status.get("conditions", []) if c["type"] == "QuotaReserved"]
    taken = status.get("admission", {}).get("podSetAssignments", [])
    return {
        "job": {
            "metadata": only(metadata, "name", "namespace", "creationTimestamp")
            | {"labels": dict(sorted(ours.items())[-8:]), "annotations": held},
            "spec": only(job["spec"], "suspend"),
        },
        "gpus": sum(gpus),
        "workload": {
            "spec": only(workload["spec"], "priority", "active"),
            "status": only(status, "requeueState")
            | {
                "conditions": [
                    {**only(c, "type", "status"), "message": c["message"][:300]} for c in reserved
                ],
                "admission": {"podSetAssignments": [only(each, "resourceUsage") for each in taken]},
            },
        },
    }


class Keeper:
    def __init__(self, namespace: str, members_prefix: str) -> None:
        self._namespace, self._members_prefix = namespace, members_prefix
        self._hopeless_since: dict[str, float] = {}

    def patches(self, workloads: list[Object], jobs: list[Object], now: float) -> Iterator[Patch]:
        by_uid = {job["metadata"]["uid"]: job for job in jobs}
        before, self._hopeless_since = self._hopeless_since, {}
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now))
        for workload in workloads:
            uid = workload["metadata"].get("labels", {}).get("kueue.x-k8s.io/job-uid")
            conditions = {c["type"]: c for c in workload.get("status", {}).get("conditions", [])}
            if not (job := by_uid.get(uid)) or "Finished" in conditions:
                continue
            status, reserved = job.get("status", {}), conditions.get("QuotaReserved", {})
            if status.get("jobDeploymentStatus") == "ValidationFailed":
                # Not on the RayJob, where KubeRay would put its own verdict back.
                yield self._finished(workload, status.get("message", ""), stamp)
            elif reserved.get("status") == "False" and NEVER.search(reserved["message"]):
                since = self._hopeless_since[uid] = before.get(uid, now)
                if now - since >= PATIENCE_S and status.get("jobDeploymentStatus") not in ENDED:
                    why = f"the queue can never start it: {reserved['message']}; submit it again"
                    yield from self._failed(workload, job, why, stamp)

    def _finished(self, workload: Object, why: str, stamp: str) -> Patch:
        metadata = workload["metadata"]
        finished = {"type": "Finished", "status": "True", "reason": "Failed"}
        finished |= {"message": why, "lastTransitionTime": stamp}
        return f"{path_of('Workload', workload)}/status", {
            "metadata": {"resourceVersion": metadata["resourceVersion"]},
            "status": {"conditions": [*workload.get("status", {}).get("conditions", []), finished]},
        }

    def _failed(self, workload: Object, job: Object, why: str, stamp: str) -> Iterator[Patch]:
        if "template" in job.get("spec", {}):  # only Kubernetes may say that a plain Job has failed
            yield path_of("Job", job), {"metadata": {"annotations": {NEVER_STARTS: why}}}
            yield self._finished(workload, why, stamp)
        else:
            failed = {"jobDeploymentStatus": "Failed", "reason": "SubmissionFailed", "message": why}
            times = {"startTime": stamp, "endTime": stamp}
            yield f"{path_of('RayJob', job)}/status", {"status": failed | times}

    def _is_open(self, workload: Object) -> bool:
        namespace = workload["metadata"]["namespace"]
        is_ours = namespace == self._namespace or namespace.startswith(self._members_prefix)
        conditions = workload.get("status", {}).get("conditions", [])
        return is_ours and all(condition["type"] != "Finished" for condition in conditions)

    def look(self) -> None:
        # Jobs that ended long ago are still there, so the workloads say which to fetch.
        workloads = filter(self._is_open, call("/apis/kueue.x-k8s.io/v1beta2/workloads")["items"])
        pairs = [
            (workload, job)
            for workload in workloads
            for owner in workload["metadata"].get("ownerReferences", [])
            if owner["kind"] in COLLECTIONS
            for jobs in [COLLECTIONS[owner["kind"]].format(workload["metadata"]["namespace"])]
            for job in call(f"{jobs}?fieldSelector=metadata.name={owner['name']}")["items"]
            if "deletionTimestamp" not in job["metadata"]
        ]
        pairs.sort(
            key=lambda pair: (
                bool(pair[1]["spec"].get("suspend")),
                pair[1]["metadata"]["creationTimestamp"],
            )
        )
        listed = json.dumps([for_members(*pair) for pair in pairs[:MOST_LISTED]])
        call(
            f"/api/v1/namespaces/{self._namespace}/configmaps/lab-queue",
            {"data": {"queue.json": listed}},
        )
        changes = self.patches([w for w, _ in pairs], [job for _, job in pairs], time.time())
        for path, change in list(changes):
            print(f"ending {path}")
            call(path, change)


if __name__ == "__main__":
    keeper = Keeper(*sys.argv[1:])
    while True:
        try:
            keeper.look()
        except OSError as error:
            print(f"will try again: {error}")
        time.sleep(POLL_S)

"""Runs in a pod, as `python -c`, and ends jobs that would block the queue. Standard library only.

Kueue gives its quota to a RayJob that KubeRay has found invalid, and keeps a job that is too large
at the head of the line.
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
POLL_S = 5
NEVER = re.compile(r"> maximum capacity|unavailable in ClusterQueue|LocalQueue \S+ doesn't exist")
NEVER_STARTS = "zerolab.io/never-starts"
ENDED = ("Complete", "Failed")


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


class Keeper:
    def __init__(self, namespace: str) -> None:
        self.jobs = {
            "RayJob": f"/apis/ray.io/v1/namespaces/{namespace}/rayjobs",
            "Job": f"/apis/batch/v1/namespaces/{namespace}/jobs",
        }
        self.workloads = f"/apis/kueue.x-k8s.io/v1beta2/namespaces/{namespace}/workloads"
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
        return f"{self.workloads}/{metadata['name']}/status", {
            "metadata": {"resourceVersion": metadata["resourceVersion"]},
            "status": {"conditions": [*workload.get("status", {}).get("conditions", []), finished]},
        }

    def _failed(self, workload: Object, job: Object, why: str, stamp: str) -> Iterator[Patch]:
        name = job["metadata"]["name"]
        if "template" in job.get("spec", {}):  # only Kubernetes may say that a plain Job has failed
            yield f"{self.jobs['Job']}/{name}", {"metadata": {"annotations": {NEVER_STARTS: why}}}
            yield self._finished(workload, why, stamp)
        else:
            failed = {"jobDeploymentStatus": "Failed", "reason": "SubmissionFailed", "message": why}
            times = {"startTime": stamp, "endTime": stamp}
            yield f"{self.jobs['RayJob']}/{name}/status", {"status": failed | times}

    def look(self) -> None:
        # Jobs that ended long ago are still there, so the workloads say which to fetch.
        workloads = [
            workload
            for workload in call(self.workloads)["items"]
            if all(
                c["type"] != "Finished" for c in workload.get("status", {}).get("conditions", [])
            )
        ]
        owners = (o for w in workloads for o in w["metadata"].get("ownerReferences", []))
        paths = (f"{self.jobs[o['kind']]}?fieldSelector=metadata.name={o['name']}" for o in owners)
        jobs = [job for path in paths for job in call(path)["items"]]
        for path, change in list(self.patches(workloads, jobs, time.time())):
            print(f"ending {path}")
            call(path, change)


if __name__ == "__main__":
    keeper = Keeper(sys.argv[1])
    while True:
        try:
            keeper.look()
        except OSError as error:
            print(f"will try again: {error}")
        time.sleep(POLL_S)

"""Ends jobs that would block the queue.

Kueue gives its quota to a RayJob that KubeRay has found invalid, and keeps a job that is too large
at the head of the line.
"""

import re
from collections.abc import Iterable, Iterator

from .api import Object, Patch, condition, kind_of, path_of, stamp_of

# Kueue may say the same while it starts, or while `pulumi up` changes the queues.
PATIENCE_S = 60
_NEVER = re.compile(r"> maximum capacity|unavailable in ClusterQueue|LocalQueue \S+ doesn't exist")
_NEVER_STARTS = "zerolab.io/never-starts"
_ENDED = ("Complete", "Failed")


def is_hopeless(workload: Object) -> bool:
    reserved = condition(workload, "QuotaReserved")
    return reserved.get("status") == "False" and bool(_NEVER.search(reserved["message"]))


class DeadEnds:
    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def patches(self, pairs: Iterable[tuple[Object, Object]], now: float) -> Iterator[Patch]:
        """`pairs` are workloads that have not finished, each with its job."""
        before, self._since = self._since, {}
        for workload, job in pairs:
            status, uid = job.get("status", {}), job["metadata"]["uid"]
            if status.get("jobDeploymentStatus") == "ValidationFailed":
                # Not on the RayJob, where KubeRay would put its own verdict back.
                yield _finished(workload, status.get("message", ""), stamp_of(now))
            elif is_hopeless(workload):
                since = self._since[uid] = before.get(uid, now)
                if now - since >= PATIENCE_S and status.get("jobDeploymentStatus") not in _ENDED:
                    reason = condition(workload, "QuotaReserved")["message"]
                    why = f"the queue can never start it: {reason}; submit it again"
                    yield from _failed(workload, job, why, stamp_of(now))


def _finished(workload: Object, why: str, stamp: str) -> Patch:
    finished = {"type": "Finished", "status": "True", "reason": "Failed"}
    finished |= {"message": why, "lastTransitionTime": stamp}
    return f"{path_of('Workload', workload)}/status", {
        "metadata": {"resourceVersion": workload["metadata"]["resourceVersion"]},
        "status": {"conditions": [*workload.get("status", {}).get("conditions", []), finished]},
    }


def _failed(workload: Object, job: Object, why: str, stamp: str) -> Iterator[Patch]:
    if kind_of(job) == "Job":  # only Kubernetes may say that a plain Job has failed
        yield path_of("Job", job), {"metadata": {"annotations": {_NEVER_STARTS: why}}}
        yield _finished(workload, why, stamp)
    else:
        failed = {"jobDeploymentStatus": "Failed", "reason": "SubmissionFailed", "message": why}
        times = {"startTime": stamp, "endTime": stamp}
        yield f"{path_of('RayJob', job)}/status", {"status": failed | times}

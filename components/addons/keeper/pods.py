"""What the keeper remembers of a pod."""

from .api import GPU, Object, labels_of, only, requests_of, seconds


def summary(pod: Object) -> Object:
    metadata, status, labels = pod["metadata"], pod["status"], labels_of(pod)
    needs = requests_of(pod["spec"])
    ends = [
        each["state"].get("terminated", {}).get("finishedAt")
        for each in status.get("containerStatuses", [])
    ]
    start = seconds(status["startTime"]) if "startTime" in status else None
    end = None
    if start and status["phase"] in ("Succeeded", "Failed"):
        changes = (each["lastTransitionTime"] for each in status.get("conditions", []))
        # The container of a pod that was lost or refused has no time of its own.
        end = max([start, *map(seconds, [*filter(None, ends)] or filter(None, changes))])
    # KubeRay names a job's cluster after the job, and makes another for each start.
    job = labels.get("ray.io/cluster", "").rpartition("-")[0]
    return {
        "metadata": only(metadata, "uid", "name", "namespace"),
        "app": labels.get("app.kubernetes.io/name"),
        "is_standing": any(o["kind"] == "ReplicaSet" for o in metadata.get("ownerReferences", [])),
        "job": job or labels.get("batch.kubernetes.io/job-name") or metadata["name"],
        "node": pod["spec"].get("nodeName"),
        "address": status.get("podIP"),
        "gpus": round(needs[GPU]),
        "cpu": round(needs["cpu"], 3),
        "start": start,
        "end": end,
    }

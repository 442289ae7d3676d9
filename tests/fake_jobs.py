"""What the stand-ins for a cluster have in common."""

from zerolab.jobs.backends.cluster.job_objects import job_name

ADMINISTRATOR = {"status": {"userInfo": {"username": "kubernetes-admin"}}}
"""The API server's answer to who asks."""


def path_of_job(ref):
    return f"/apis/ray.io/v1/namespaces/ai-training/rayjobs/{job_name(ref.run, ref.id)}"


def job_at(path, labels=None, **status):
    metadata = {"name": path.rpartition("/")[2], "namespace": "ai-training", "labels": labels or {}}
    return {"metadata": metadata, "spec": {"entrypoint": "train"}, "status": status}

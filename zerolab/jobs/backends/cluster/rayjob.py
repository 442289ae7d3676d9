"""The RayJob of one submission, with a Ray cluster of its own."""

from zerolab import versions
from zerolab.jobs.backends.cluster.job_pods import (
    ENTRYPOINT,
    Setting,
    allow_for_preemption,
    job_metadata,
    pod_template,
    worker_template,
)
from zerolab.jobs.backends.cluster.training_pod import Manifest
from zerolab.plan import published
from zerolab.plan.cluster.resources import HEAD, SUBMITTER
from zerolab.plan.run.pods import worker_pod
from zerolab.training.contract.records import WorkerGroup
from zerolab.training.contract.spec import Contract

START_DEADLINE_S = 1800

# A lost node may take the submitter along. It is the entrypoint that keeps to max_restarts.
_SUBMITTER_RETRIES = 20
# Batches never pass through Ray's object store, which by default takes 30% of a pod's memory.
_OBJECT_STORE = {"object-store-memory": str(200 * 2**20)}

# In place of KubeRay's init container, which imports Ray on a fifth of a core every five seconds.
# Some clusters' DNS remembers for 30 s that the head had no address yet, hence the first pause.
_AWAIT_HEAD = (
    'sleep 3; until (: </dev/tcp/"$FQ_RAY_IP"/"$RAY_PORT") 2>/dev/null; do sleep 0.3; done'
)
# KubeRay's own first looks after ten seconds, and then every five.
_READINESS = {
    "httpGet": {"path": "/api/healthz", "port": 52365},
    "periodSeconds": 1,
    "timeoutSeconds": 5,
    "failureThreshold": 30,
}


def ray_job(contract: Contract, setting: Setting) -> Manifest:
    """Never with `suspend`, which Kueue's webhook sets."""
    assert contract.run.pods
    metadata, limit_s = job_metadata(contract, setting.queue), contract.run.time_limit_s
    submitter = pod_template(contract, setting, SUBMITTER)
    submitter["spec"]["restartPolicy"] = "Never"
    entrypoint = f"python -m {ENTRYPOINT}"
    submit = ["python", "-m", "zerolab.training.launch.submitter", entrypoint]
    submitter["spec"]["containers"][0]["command"] = submit
    head = pod_template(contract, setting, HEAD)
    head["spec"]["containers"][0]["readinessProbe"] = _READINESS
    allow_for_preemption(head, setting, "head")
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": metadata,
        "spec": {
            **({"activeDeadlineSeconds": limit_s} if limit_s else {}),
            "entrypoint": entrypoint,
            "submissionMode": "K8sJobMode",  # the only mode that survives losing the head
            "shutdownAfterJobFinishes": True,
            # Or a cluster that never becomes whole would hold its GPUs for ever.
            "preRunningDeadlineSeconds": START_DEADLINE_S,
            "submitterConfig": {"backoffLimit": _SUBMITTER_RETRIES},
            "submitterPodTemplate": submitter,
            "rayClusterSpec": {
                "rayVersion": versions.RAY,
                "authOptions": {"mode": "token"},
                "headGroupSpec": {
                    "rayStartParams": {"num-cpus": "0", "num-gpus": "0", **_OBJECT_STORE},
                    "template": head,
                },
                "workerGroupSpecs": [
                    _workers(contract, setting, group) for group in contract.run.pods.groups
                ],
            },
        },
    }


def _workers(contract: Contract, setting: Setting, group: WorkerGroup) -> Manifest:
    pods = contract.run.pods
    assert pods
    size = worker_pod(pods, group, contract.run.accelerator == "gpu")
    template = worker_template(contract, setting, group)
    # KubeRay puts `ray start` after a container's own command.
    template["spec"]["containers"][0] |= {"command": [_AWAIT_HEAD], "readinessProbe": _READINESS}
    allow_for_preemption(template, setting, "worker")
    if not size.gpus:
        labels = {published.SUBMISSION_LABEL: contract.submission.id, "ray.io/node-type": "worker"}
        template["spec"]["topologySpreadConstraints"] = [
            {
                "topologyKey": "kubernetes.io/hostname",
                "maxSkew": 1,
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": {"matchLabels": labels},
            }
        ]
    return {
        "groupName": f"ranks-{group.ranks_per_pod}",
        **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), group.pods),
        "rayStartParams": {
            # Exactly what its ranks ask of Ray, so that no other rank fits in the pod.
            "num-cpus": str(pods.rank_threads * group.ranks_per_pod),
            "num-gpus": str(size.gpus),
            **_OBJECT_STORE,
        },
        "template": template,
    }

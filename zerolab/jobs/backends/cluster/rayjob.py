"""The RayJob of one submission, with a Ray cluster of its own."""

from zerolab import versions
from zerolab.jobs.backends.cluster.training_pod import HOME, Manifest, mount, training_pod
from zerolab.jobs.backends.ray_settings import NO_METADATA_FILE, RAY_VARIABLES
from zerolab.jobs.submissions import Ref
from zerolab.kube import path_of
from zerolab.lab.stack import SHARED
from zerolab.plan import published
from zerolab.plan.cluster.queue import PRIORITY_LABEL, QUEUE_LABEL
from zerolab.plan.cluster.resources import HEAD, SUBMITTER, Resources
from zerolab.plan.cluster.runtime import Runtime, code_paths
from zerolab.plan.run.pods import worker_pod
from zerolab.training.contract import trackers
from zerolab.training.contract.records import WorkerGroup
from zerolab.training.contract.scratch import swaps
from zerolab.training.contract.spec import MOUNT_PATH, SCRATCH_PATH, Contract

RAYJOBS = "ray.io/v1/rayjobs"
START_DEADLINE_S = 1800

_MAX_NAME = 47
# A lost head takes one or more. It is the entrypoint that keeps to max_restarts.
_SUBMITTER_RETRIES = 20
_CODE = "/opt/zerolab/code"
# Batches never pass through Ray's object store, which by default takes 30% of a pod's memory.
_OBJECT_STORE = {"object-store-memory": str(200 * 2**20)}
# A head that names any port gets only those in its Service.
_RAY_PORTS = {"gcs-server": 6379, "dashboard": 8265}


def job_name(run: str, submission: str) -> str:
    return f"{run[: _MAX_NAME - len(submission) - 1].rstrip('-')}-{submission}"


def job_path(ref: Ref) -> str:
    return path_of(RAYJOBS, published.NAMESPACE, job_name(ref.run, ref.id))


def _metadata(contract: Contract) -> Manifest:
    run, submission = contract.run.name, contract.submission.id
    labels = {
        published.RUN_LABEL: run,
        published.SUBMISSION_LABEL: submission,
        published.USER_LABEL: contract.submission.user,
    }
    return {"name": job_name(run, submission), "labels": labels}


def contract_map(contract: Contract, presets: dict[str, str], job: Manifest) -> Manifest:
    """The submission's own copy, which no `pulumi up` can change. It goes when `job` does."""
    owner = {key: job[key] for key in ("apiVersion", "kind")}
    owner |= {key: job["metadata"][key] for key in ("name", "uid")}
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {**_metadata(contract), "ownerReferences": [owner]},
        "immutable": True,
        "data": {**presets, **contract.files(), NO_METADATA_FILE: "{}"},
    }


def ray_job(contract: Contract, runtime: Runtime, queue: str | None = None) -> Manifest:
    """Never with `suspend`, which Kueue's webhook sets."""
    assert contract.run.pods
    metadata, limit_s = _metadata(contract), contract.run.time_limit_s
    if queue:
        metadata["labels"] |= {QUEUE_LABEL: queue, PRIORITY_LABEL: contract.run.priority}
    if contract.run.has_steps and not contract.submission.trial:
        metadata["annotations"] = {published.PAUSES_ANNOTATION: "true"}
    submitter = _pod(contract, runtime, SUBMITTER)
    submitter["spec"]["restartPolicy"] = "Never"
    head = _pod(contract, runtime, HEAD)
    if contract.run.head_ports:
        named = _RAY_PORTS | contract.run.head_ports
        ports = [{"name": name, "containerPort": port} for name, port in named.items()]
        head["spec"]["containers"][0]["ports"] = ports
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": metadata,
        "spec": {
            **({"activeDeadlineSeconds": limit_s} if limit_s else {}),
            "entrypoint": "python -m zerolab.training.entrypoint",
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
                    _workers(contract, runtime, group) for group in contract.run.pods.groups
                ],
            },
        },
    }


def _workers(contract: Contract, runtime: Runtime, group: WorkerGroup) -> Manifest:
    pods = contract.run.pods
    assert pods
    size = worker_pod(pods, group, contract.run.accelerator == "gpu")
    template = _pod(contract, runtime, size)
    if swaps(contract):
        claim = {"persistentVolumeClaim": {"claimName": published.SCRATCH_CLAIM}}
        mount(template["spec"], "scratch", claim, SCRATCH_PATH)
    if group.nodes:
        # A field selector takes one name, and terms are alternatives.
        terms = [
            {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
            for node in group.nodes
        ]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        template["spec"]["affinity"] = {"nodeAffinity": required}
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


def _pod(contract: Contract, runtime: Runtime, size: Resources) -> Manifest:
    metadata = _metadata(contract)
    spec = training_pod(runtime, size, {**RAY_VARIABLES, "PYTHONPATH": _CODE})
    secrets = {"HF_TOKEN": (published.HF_TOKEN_SECRET, "token")}
    if contract.run.inputs.trackers:
        secrets |= {
            name: (published.TRACKERS_SECRET, key) for key, name in trackers.SECRETS.items()
        }
    for variable, (name, key) in secrets.items():
        source = {"secretKeyRef": {"name": name, "key": key, "optional": True}}
        spec["containers"][0]["env"].append({"name": variable, "valueFrom": source})
    own = {"configMap": {"name": metadata["name"]}}
    mount(spec, "contract", own, MOUNT_PATH)
    mount(spec, "contract", own, f"{HOME}/{NO_METADATA_FILE}", subPath=NO_METADATA_FILE)
    files = [{"key": key, "path": path} for key, path in code_paths().items()]
    code = {"configMap": {"name": runtime.code, "items": files}}
    mount(spec, "code", code, f"{_CODE}/zerolab/training")
    mount(spec, "shared", {"persistentVolumeClaim": {"claimName": published.SHARED_CLAIM}}, SHARED)
    return {"metadata": {"labels": metadata["labels"]}, "spec": spec}

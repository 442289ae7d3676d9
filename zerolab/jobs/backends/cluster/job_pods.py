"""What every submission's objects share: names and labels, its ConfigMap, and its pods."""

from collections.abc import Collection
from dataclasses import dataclass

from zerolab.jobs.backends.cluster.job_objects import job_name
from zerolab.jobs.backends.cluster.training_pod import HOME, Manifest, mount, training_pod
from zerolab.jobs.backends.ray_settings import NO_METADATA_FILE, RAY_VARIABLES
from zerolab.lab.schema import ADMINISTRATOR
from zerolab.plan import published
from zerolab.plan.cluster.queue import LOW_QUEUE, PRIORITY_LABEL, QUEUE_LABEL
from zerolab.plan.cluster.resources import Resources
from zerolab.plan.cluster.runtime import Runtime, code_paths
from zerolab.plan.run.pods import worker_pod
from zerolab.plan.spaces import LASTING_HOME, namespace_of, volume_mounts
from zerolab.training.contract import trackers
from zerolab.training.contract.pausing import GRACE_S
from zerolab.training.contract.records import WorkerGroup
from zerolab.training.contract.scratch import swaps
from zerolab.training.contract.spec import MOUNT_PATH, SCRATCH_PATH, Contract
from zerolab.training.launch.fencing import POD_VARIABLE
from zerolab.training.model.download import CACHE_VARIABLE

ENTRYPOINT = "zerolab.training.entrypoint"
_CODE = "/opt/zerolab/code"
_MODEL_CACHE = (
    f"http://{published.MODEL_CACHE}.{published.SYSTEM_NAMESPACE}.svc:{published.MODEL_CACHE_PORT}"
)


@dataclass(frozen=True)
class Setting:
    """What a submission's pods take from the lab."""

    runtime: Runtime
    queue: str | None = None
    own_secrets: Collection[str] = ()
    """Those that its owner has set, and that take the place of the lab's."""


def _metadata(contract: Contract) -> Manifest:
    run, submission = contract.run.name, contract.submission.id
    labels = {
        published.RUN_LABEL: run,
        published.SUBMISSION_LABEL: submission,
        published.USER_LABEL: contract.submission.user,
    }
    return {
        "name": job_name(run, submission),
        "namespace": namespace_of(contract.submission.user),
        "labels": labels,
    }


def job_metadata(contract: Contract, queue: str | None) -> Manifest:
    metadata = _metadata(contract)
    if queue:
        metadata["labels"] |= {QUEUE_LABEL: queue, PRIORITY_LABEL: contract.run.priority}
    if contract.run.has_steps and not contract.submission.trial:
        metadata["annotations"] = {published.PAUSES_ANNOTATION: "true"}
    return metadata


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


def allow_for_preemption(template: Manifest, setting: Setting, role: str) -> None:
    """Kueue deletes the pods, and kubelet runs this hook before it ends each."""
    if setting.queue == LOW_QUEUE:
        spec = template["spec"]
        spec["terminationGracePeriodSeconds"] += GRACE_S
        command = ["python3", "-m", "zerolab.training.launch.preemption", role]
        spec["containers"][0]["lifecycle"] = {"preStop": {"exec": {"command": command}}}


def worker_template(contract: Contract, setting: Setting, group: WorkerGroup) -> Manifest:
    pods = contract.run.pods
    assert pods
    size = worker_pod(pods, group, contract.run.accelerator == "gpu")
    template = pod_template(contract, setting, size)
    if swaps(contract):
        claim = {"persistentVolumeClaim": {"claimName": published.SCRATCH_CLAIM}}
        user = contract.submission.user
        own = {} if user == ADMINISTRATOR else {"subPath": user}
        mount(template["spec"], "scratch", claim, SCRATCH_PATH, **own)
    if group.nodes:
        # A field selector takes one name, and terms are alternatives.
        terms = [
            {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
            for node in group.nodes
        ]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        template["spec"]["affinity"] = {"nodeAffinity": required}
    return template


def pod_template(contract: Contract, setting: Setting, size: Resources) -> Manifest:
    metadata, runtime, user = _metadata(contract), setting.runtime, contract.submission.user
    variables = {**RAY_VARIABLES, "PYTHONPATH": _CODE}
    if contract.run.pods and not contract.run.needs_ray:  # or torch counts the whole node's cores
        variables["OMP_NUM_THREADS"] = str(contract.run.pods.rank_threads * contract.run.workers)
    if user != ADMINISTRATOR:
        variables[CACHE_VARIABLE] = _MODEL_CACHE
    if contract.run.keeps_home:
        variables["HOME"] = LASTING_HOME
    spec = training_pod(runtime, size, variables, contract.run.own_image)
    own_name = {"fieldRef": {"fieldPath": "metadata.name"}}
    spec["containers"][0]["env"].append({"name": POD_VARIABLE, "valueFrom": own_name})
    secrets = {"hf_token": "HF_TOKEN"} | (trackers.SECRETS if contract.run.inputs.trackers else {})
    for secret, variable in secrets.items():
        is_own = secret in setting.own_secrets
        name, key = (published.OWN_SECRETS, secret) if is_own else published.LAB_SECRETS[secret]
        source = {"secretKeyRef": {"name": name, "key": key, "optional": True}}
        spec["containers"][0]["env"].append({"name": variable, "valueFrom": source})
    own = {"configMap": {"name": metadata["name"]}}
    mount(spec, "contract", own, MOUNT_PATH)
    mount(spec, "contract", own, f"{HOME}/{NO_METADATA_FILE}", subPath=NO_METADATA_FILE)
    files = [{"key": key, "path": path} for key, path in code_paths().items()]
    code = {"configMap": {"name": runtime.code, "items": files}}
    mount(spec, "code", code, f"{_CODE}/zerolab/training")
    claim = {"persistentVolumeClaim": {"claimName": published.SHARED_CLAIM}}
    spec["volumes"].append({"name": "shared", **claim})
    spec["containers"][0]["volumeMounts"] += volume_mounts(user, "shared")
    return {"metadata": {"labels": metadata["labels"]}, "spec": spec}

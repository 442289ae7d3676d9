"""The Job of a submission that needs no Ray: one pod, which runs the entrypoint."""

from zerolab.jobs.backends.cluster.job_pods import (
    ENTRYPOINT,
    Setting,
    allow_for_preemption,
    job_metadata,
    worker_template,
)
from zerolab.jobs.backends.cluster.training_pod import Manifest
from zerolab.plan.published import SERVERS, SERVES_LABEL
from zerolab.training.contract.spec import Contract

# It is the entrypoint that keeps to max_restarts.
_MORE_TRIES = 3
_FAILURES = [
    {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
    # The entrypoint has written its result.
    {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1]}},
]


def plain_job(contract: Contract, setting: Setting) -> Manifest:
    run, metadata = contract.run, job_metadata(contract, setting.queue)
    assert run.pods
    [group] = run.pods.groups
    template = worker_template(contract, setting, group)
    allow_for_preemption(template, setting, "head")
    template["spec"]["restartPolicy"] = "Never"
    [container] = template["spec"]["containers"]
    container["command"] = ["python3", "-m", ENTRYPOINT]
    container["terminationMessagePolicy"] = "FallbackToLogsOnError"
    if run.ports:
        container["ports"] = [{"name": name, "containerPort": n} for name, n in run.ports.items()]
        # Its name in the cluster's DNS, which a pod that replaces it keeps.
        template["spec"] |= {"hostname": metadata["name"], "subdomain": SERVERS}
        template["metadata"]["labels"][SERVES_LABEL] = "true"
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata,
        "spec": {
            **({"activeDeadlineSeconds": run.time_limit_s} if run.time_limit_s else {}),
            "suspend": bool(setting.queue),  # until Kueue admits it
            "backoffLimit": run.max_restarts + _MORE_TRIES,
            "podFailurePolicy": {"rules": _FAILURES},
            "template": template,
        },
    }

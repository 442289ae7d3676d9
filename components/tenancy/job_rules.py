"""What a RayJob must be like: anyone's for the queue's sake, and a member's for the nodes'."""

import json

from zerolab.components.tenancy.policies import Policy
from zerolab.lab.problems import either
from zerolab.lab.units import MIB, format_cpu, format_duration, format_size
from zerolab.plan.cluster.queue import (
    DEFAULT_QUEUE,
    PRIORITIES,
    PRIORITY_LABEL,
    QUEUE_LABEL,
    queue_of,
)
from zerolab.plan.cluster.resources import GPU, Resources
from zerolab.plan.planner import Plan
from zerolab.plan.published import ENVIRONMENTS_CLAIM, MEMBER_USERNAME, USER_LABEL

_RAYJOBS = ("ray.io", "rayjobs")
_BY_A_MEMBER = f"request.userInfo.username.startsWith('{MEMBER_USERNAME}')"
_MEMBER = {"member": f"request.userInfo.username.substring({len(MEMBER_USERNAME)})"}
_PARTS = {
    "labels": "object.metadata.?labels.orValue({})",
    "queue": f"variables.labels[?'{QUEUE_LABEL}'].orValue('')",
    "cluster": "object.spec.rayClusterSpec",
    "groups": "variables.cluster.?workerGroupSpecs.orValue([])",
    "singles": "[variables.cluster.headGroupSpec.template.spec]"
    " + (has(object.spec.submitterPodTemplate) ? [object.spec.submitterPodTemplate.spec] : [])",
    "pods": "variables.singles + variables.groups.map(g, g.template.spec)",
}
# Others would have KubeRay make services, accounts or volumes, or take the job from Kueue.
_FIELDS = {
    "object.spec": (
        *("entrypoint", "entrypointNumCpus", "entrypointNumGpus", "entrypointResources"),
        *("runtimeEnvYAML", "metadata", "jobId", "suspend", "backoffLimit", "rayClusterSpec"),
        *("submissionMode", "submitterConfig", "submitterPodTemplate"),
        *("shutdownAfterJobFinishes", "ttlSecondsAfterFinished"),
        *("activeDeadlineSeconds", "preRunningDeadlineSeconds"),
    ),
    "variables.cluster": (
        *("rayVersion", "authOptions", "headGroupSpec", "workerGroupSpecs"),
        "enableInTreeAutoscaling",  # which Kueue refuses if it is true
    ),
    "variables.cluster.headGroupSpec": ("template", "rayStartParams", "resources", "labels"),
}
_VOLUMES = ("configMap", "secret", "emptyDir", "persistentVolumeClaim", "downwardAPI", "projected")


def _cel(value: object) -> str:
    """JSON's texts, lists and maps are also CEL's."""
    return json.dumps(value)


def _total(resource: str) -> str:
    def of(pod: str) -> str:
        request, limit = (f"c.?resources.?{kind}[?'{resource}']" for kind in ("requests", "limits"))
        amount = f"quantity(string({request}.or({limit}).orValue('0'))).asApproximateFloat()"
        return f"{pod}.containers.map(c, {amount}).sum()"

    count = "double(g.?replicas.orValue(0)) * double(g.?numOfHosts.orValue(1))"
    workers = f"variables.groups.map(g, {count} * {of('g.template.spec')})"
    return f"(variables.singles.map(p, {of('p')}) + {workers}).sum()"


def _each_container(holds: str) -> str:
    return f"variables.pods.all(p, (p.containers + p.?initContainers.orValue([])).all(c, {holds}))"


def for_the_queue(plan: Plan, size: Resources, queues: list[str]) -> Policy:
    def fits(name: str, most: float, asked: str, shown: str) -> tuple[str, str]:
        # Sums of fractions are not exact.
        return (
            f"variables.{name} <= {most + 1e-6:f}",
            f"'it asks for ' + string({asked}) + {_cel(f'{shown}, so it could never start')}",
        )

    lab = plan.lab
    rules = [
        (
            f"variables.queue in {_cel(queues)}",
            _cel(f"its label {QUEUE_LABEL} names no queue of this lab; remove the label"),
        ),
        (
            f"variables.labels[?'{PRIORITY_LABEL}'].orValue('normal') in {_cel(list(PRIORITIES))}",
            _cel(f"set its label {PRIORITY_LABEL} to {either(PRIORITIES)}"),
        ),
        (
            "object.spec.?ttlSecondsAfterFinished.orValue(0) == 0",
            _cel("remove ttlSecondsAfterFinished: the next job needs the pods' room at once"),
        ),
        (
            "variables.groups.all(g, g.?minReplicas.orValue(0) <= g.?replicas.orValue(0))",
            _cel("set each worker group's replicas to its minReplicas or more"),
        ),
        (
            _each_container(
                "c.?resources.?limits.?memory.hasValue()"
                " && c.?resources.?requests.?cpu.or(c.?resources.?limits.?cpu).hasValue()"
            ),
            _cel("give each container resources.requests.cpu and resources.limits.memory"),
        ),
        fits("gpus", size.gpus, "int(variables.gpus)", f" GPUs, and the lab has {size.gpus}"),
        fits(
            "cpu",
            size.cpu_millis / 1000,
            "int(variables.cpu * 1000.0 + 0.5)",
            f"m CPU, and the queue has {format_cpu(size.cpu_millis)}",
        ),
        fits(
            "memory",
            size.memory_bytes,
            f"int(variables.memory / {MIB}.0)",
            f"Mi of memory, and the queue has {format_size(size.memory_bytes)}",
        ),
    ]
    if limits := {queue_of(lab, u): limit for u in lab.users if (limit := lab.gpu_limit(u))}:
        limit_of = f"{_cel(limits)}[?variables.queue].orValue({size.gpus})"
        message = f"'it asks for more GPUs than its member may hold: ' + string({limit_of})"
        rules.append((f"variables.gpus <= double({limit_of})", message))
    if limit_s := lab.queue and lab.queue.time_limit_s:
        shown = format_duration(limit_s)
        rules.append(
            (
                f"object.spec.?activeDeadlineSeconds.orValue({limit_s + 1}) <= {limit_s}"
                " && object.spec.?backoffLimit.orValue(0) == 0",
                _cel(
                    f"a job may run for {shown}: set spec.activeDeadlineSeconds to at most "
                    f"{limit_s}, and no backoffLimit"
                ),
            )
        )
    totals = {"gpus": _total(GPU), "cpu": _total("cpu"), "memory": _total("memory")}
    when = "has(object.spec.rayClusterSpec)"
    return Policy("queue", _RAYJOBS, "CREATE", when, rules, _PARTS | totals)


def for_members(plan: Plan) -> list[Policy]:
    """Pod Security refuses most of this too, but only once the job has taken its turn."""
    queues = {user: queue_of(plan.lab, user) for user in plan.lab.users}
    own_queue = f"{_cel(queues)}[?variables.member].orValue('{DEFAULT_QUEUE}')"
    kueues = f"!key.contains('kueue.x-k8s.io/') || key in {_cel([QUEUE_LABEL, PRIORITY_LABEL])}"
    volumes = "variables.pods.all(p, p.?volumes.orValue([]).all(v, {}))".format
    rules = [
        ("has(object.spec.rayClusterSpec)", _cel("a member's job brings its own rayClusterSpec")),
        *(
            (
                f"{place}.all(key, key in {_cel(keys)})",
                f"'a member may not set ' + {place}.filter(key, !(key in {_cel(keys)}))[0]",
            )
            for place, keys in _FIELDS.items()
        ),
        (
            f"variables.queue == {own_queue}",
            f"'give it the label {QUEUE_LABEL}: ' + {own_queue}",
        ),
        (
            f"variables.labels[?'{USER_LABEL}'].orValue(variables.member) == variables.member",
            f"'its label {USER_LABEL} must be ' + variables.member",
        ),
        (
            f"variables.labels.all(key, {kueues})"
            f" && object.metadata.?annotations.orValue({{}}).all(key, {kueues})"
            " && !has(object.metadata.ownerReferences) && !has(object.metadata.finalizers)",
            _cel("a member's job has no owner or finalizer, and tells Kueue only its priority"),
        ),
        (
            _each_container(
                "!c.?securityContext.?privileged.orValue(false)"
                " && size(c.?securityContext.?capabilities.?add.orValue([])) == 0"
            ),
            _cel("a member's containers may not be privileged, or add capabilities"),
        ),
        (
            "variables.pods.all(p, !p.?hostNetwork.orValue(false) && !p.?hostPID.orValue(false)"
            " && !p.?hostIPC.orValue(false) && !has(p.priorityClassName))",
            _cel("a member's pods may not set hostNetwork, hostPID, hostIPC or priorityClassName"),
        ),
        (
            volumes(f"v.all(key, key in {_cel(['name', *_VOLUMES])})"),
            _cel(f"a member's pods may not mount a host path: only a {either(_VOLUMES)}"),
        ),
        (
            volumes(
                f"v.?persistentVolumeClaim.?claimName.orValue('') != '{ENVIRONMENTS_CLAIM}'"
                " || v.persistentVolumeClaim.?readOnly.orValue(false)"
            ),
            _cel(f"the claim {ENVIRONMENTS_CLAIM} is the node's own folder: set its readOnly"),
        ),
        (
            _each_container(
                "c.?env.orValue([]).all(e, e.name != 'NVIDIA_VISIBLE_DEVICES'"
                " || e.?value.orValue('') in ['void', 'none'])"
            ),
            _cel(f"ask for GPUs as resources.limits {GPU}, and not by NVIDIA_VISIBLE_DEVICES"),
        ),
    ]
    owner = f"oldObject.metadata.?labels[?'{USER_LABEL}'].orValue(variables.member)"
    stopping = [
        (f"{owner} == variables.member", f"'only ' + {owner} + ' may stop this job'"),
        (
            # Its cluster would run on, outside the queue and the time limit.
            "request.options.?propagationPolicy.orValue('') != 'Orphan'"
            " && !request.options.?orphanDependents.orValue(false)",
            _cel("a job's pods go with it: leave out --cascade=orphan"),
        ),
    ]
    # Or a member could take a name that the stack has yet to publish.
    naming = (
        "object.metadata.name.matches('-[0-9]{8}-[0-9]{6}-[0-9a-f]{4}$')"
        " && !has(object.metadata.finalizers)",
        _cel("a member's only ConfigMaps are those of submissions; keep files in /shared"),
    )
    return [
        Policy("members-jobs", _RAYJOBS, "CREATE", _BY_A_MEMBER, rules, _MEMBER | _PARTS),
        Policy("members-stops", _RAYJOBS, "DELETE", _BY_A_MEMBER, stopping, _MEMBER),
        Policy("members-configmaps", ("", "configmaps"), "CREATE", _BY_A_MEMBER, [naming]),
    ]

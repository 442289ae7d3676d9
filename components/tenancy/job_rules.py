"""What a job must be like: anyone's for the queue's sake, and a member's for the others'."""

import json
from dataclasses import dataclass

from zerolab.components.tenancy.policies import Policy
from zerolab.lab.problems import either
from zerolab.lab.units import MIB, format_cpu, format_duration, format_size
from zerolab.plan.cluster.queue import (
    DEFAULT_QUEUE,
    LOW_QUEUE,
    PRIORITIES,
    PRIORITY_LABEL,
    QUEUE_LABEL,
    queue_of,
)
from zerolab.plan.cluster.resources import GPU, Resources
from zerolab.plan.planner import Plan
from zerolab.plan.published import (
    ENDED_LABEL,
    ENVIRONMENTS_CLAIM,
    MEMBER_USERNAME,
    SCRATCH_CLAIM,
    SHARED_CLAIM,
    SUBMITTER_LABEL,
    USER_LABEL,
)
from zerolab.plan.spaces import MEMBER_NAMESPACE, Mount, mounts_of

_SOMEONE = "<member>"
_BY_A_MEMBER = f"request.userInfo.username.startsWith('{MEMBER_USERNAME}')"
_MEMBER = {"member": f"request.userInfo.username.substring({len(MEMBER_USERNAME)})"}


@dataclass(frozen=True)
class _Kind:
    """What sets RayJobs and plain Jobs apart. All other rules hold for both."""

    suffix: str
    """Of its policies' names."""
    resource: tuple[str, str]
    own_parts: dict[str, str]
    """CEL for `singles`, pod specs that have one pod each, and `groups`, as a Ray cluster's."""
    count: str
    """The pods of a group `g`."""
    is_queued: str
    for_the_queue: list[tuple[str, str]]
    members_fields: dict[str, tuple[str, ...]]
    """Others would have a controller make services, accounts or volumes, or pass Kueue by."""
    for_members: list[tuple[str, str]]

    @property
    def parts(self) -> dict[str, str]:
        return {
            "labels": "object.metadata.?labels.orValue({})",
            "queue": f"variables.labels[?'{QUEUE_LABEL}'].orValue('')",
            **self.own_parts,
            "pods": "variables.singles + variables.groups.map(g, g.template.spec)",
        }


def _cel(value: object) -> str:
    """JSON's texts, lists and maps are also CEL's."""
    return json.dumps(value)


_RAYJOB = _Kind(
    "",
    ("ray.io", "rayjobs"),
    {
        "cluster": "object.spec.rayClusterSpec",
        "groups": "variables.cluster.?workerGroupSpecs.orValue([])",
        "singles": "[variables.cluster.headGroupSpec.template.spec]"
        " + (has(object.spec.submitterPodTemplate) ? [object.spec.submitterPodTemplate.spec] : [])",
    },
    count="double(g.?replicas.orValue(0)) * double(g.?numOfHosts.orValue(1))",
    is_queued="has(object.spec.rayClusterSpec)",
    for_the_queue=[
        (
            "object.spec.?ttlSecondsAfterFinished.orValue(0) == 0",
            _cel("remove ttlSecondsAfterFinished: the next job needs the pods' room at once"),
        ),
        (
            "variables.groups.all(g, g.?minReplicas.orValue(0) <= g.?replicas.orValue(0))",
            _cel("set each worker group's replicas to its minReplicas or more"),
        ),
    ],
    members_fields={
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
    },
    for_members=[
        ("has(object.spec.rayClusterSpec)", _cel("a member's job brings its own rayClusterSpec")),
        (
            "has(object.spec.submitterPodTemplate) && object.spec.submissionMode == 'K8sJobMode'"
            " || object.spec.submissionMode == 'HTTPMode'",
            _cel("give it a submitterPodTemplate, or set submissionMode: HTTPMode"),
        ),
    ],
)
_PLAIN_JOB = _Kind(
    "-plain",
    ("batch", "jobs"),
    {"groups": "[object.spec]", "singles": "[]"},
    count="double(g.parallelism)",
    # Those with an owner are KubeRay's submitters, which their RayJob has paid for.
    is_queued=f"object.metadata.?labels[?'{QUEUE_LABEL}'].hasValue()"
    " && !has(object.metadata.ownerReferences)",
    for_the_queue=[
        (
            "object.spec.?suspend.orValue(false) == true",
            _cel("set spec.suspend, and the queue starts it"),
        )
    ],
    members_fields={
        "object.spec": (
            *("template", "suspend", "parallelism", "completions", "completionMode"),
            *("backoffLimit", "podFailurePolicy", "podReplacementPolicy"),
            *("activeDeadlineSeconds", "ttlSecondsAfterFinished", "selector", "manualSelector"),
        )
    },
    for_members=[
        ("!object.spec.?manualSelector.orValue(false)", _cel("a member may not set manualSelector"))
    ],
)
_KINDS = _RAYJOB, _PLAIN_JOB
_VOLUMES = ("configMap", "secret", "emptyDir", "persistentVolumeClaim", "downwardAPI", "projected")


def _total(kind: _Kind, resource: str) -> str:
    def of(pod: str) -> str:
        request, limit = (f"c.?resources.?{key}[?'{resource}']" for key in ("requests", "limits"))
        amount = f"quantity(string({request}.or({limit}).orValue('0'))).asApproximateFloat()"
        return f"{pod}.containers.map(c, {amount}).sum()"

    workers = f"variables.groups.map(g, {kind.count} * {of('g.template.spec')})"
    return f"(variables.singles.map(p, {of('p')}) + {workers}).sum()"


def _each_container(holds: str) -> str:
    return f"variables.pods.all(p, (p.containers + p.?initContainers.orValue([])).all(c, {holds}))"


def for_the_queue(plan: Plan, size: Resources, queues: list[str]) -> list[Policy]:
    return [_for_the_queue(kind, plan, size, queues) for kind in _KINDS]


def _for_the_queue(kind: _Kind, plan: Plan, size: Resources, queues: list[str]) -> Policy:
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
            f"variables.queue != '{LOW_QUEUE}'"
            f" || variables.labels[?'{PRIORITY_LABEL}'].orValue('') == 'low'",
            _cel(f"in the queue {LOW_QUEUE}, set its label {PRIORITY_LABEL} to low"),
        ),
        # With one of these, `status` and the keeper would not see it.
        *(
            (f"!('{label}' in variables.labels)", _cel(f"remove its label {label}"))
            for label in (ENDED_LABEL, SUBMITTER_LABEL)
        ),
        *kind.for_the_queue,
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
        allowed = f"a job may run for {format_duration(limit_s)}"
        rules.append(
            (
                f"object.spec.?activeDeadlineSeconds.orValue({limit_s + 1}) <= {limit_s}",
                _cel(f"{allowed}: set spec.activeDeadlineSeconds to at most {limit_s}"),
            )
        )
        if kind is _RAYJOB:  # whose time starts anew with each try
            no_retries = "object.spec.?backoffLimit.orValue(0) == 0"
            rules.append((no_retries, _cel(f"{allowed}: remove its backoffLimit")))
    amounts = {"gpus": GPU, "cpu": "cpu", "memory": "memory"}
    parts = kind.parts | {name: _total(kind, resource) for name, resource in amounts.items()}
    return Policy(f"queue{kind.suffix}", kind.resource, "CREATE", kind.is_queued, rules, parts)


def for_members(plan: Plan) -> list[Policy]:
    in_their_space = f"request.namespace.startsWith('{MEMBER_NAMESPACE}')"
    owner = {"member": f"request.namespace.substring({len(MEMBER_NAMESPACE)})"}
    # For the pods themselves too, since KubeRay adds containers to what a job has asked for.
    pods = Policy(
        "members-pods",
        ("", "pods"),
        "CREATE",
        in_their_space,
        _own_parts_only(),
        owner | {"pods": "[object.spec]"},
    )
    lasting = "!has(object.metadata.finalizers)", _cel("a member's objects have no finalizers")
    # Such a Secret would be filled with a token that never expires.
    opaque = (
        "object.?type.orValue('') != 'kubernetes.io/service-account-token'",
        _cel("a member may not ask for a token"),
    )
    return [
        pods,
        Policy("members-configmaps", ("", "configmaps"), "CREATE", _BY_A_MEMBER, [lasting]),
        Policy(
            "members-secrets", ("", "secrets"), "CREATE UPDATE", _BY_A_MEMBER, [lasting, opaque]
        ),
        *(policy for kind in _KINDS for policy in _for_members(kind, plan)),
    ]


def _own_parts_only() -> list[tuple[str, str]]:
    """What keeps a pod from other members' files and traffic."""

    def mounts_of_claim(claim: str, holds: str) -> str:
        name = "v.?persistentVolumeClaim.?claimName.orValue('')"
        is_of_it = f"p.?volumes.orValue([]).exists(v, v.name == m.name && {name} == '{claim}')"
        return _each_container(f"c.?volumeMounts.orValue([]).all(m, !{is_of_it} || ({holds}))")

    def is_mount(mount: Mount) -> str:
        folder = _cel(mount.folder).replace(_SOMEONE, '" + variables.member + "')
        return (
            f"m.?subPath.orValue('') == {folder}"
            + " && m.?readOnly.orValue(false)" * mount.read_only
        )

    allowed = mounts_of(_SOMEONE)
    listed = either(f"{m.folder}{' (readOnly)' * m.read_only}" for m in allowed)
    return [
        (
            mounts_of_claim(SHARED_CLAIM, " || ".join(f"({is_mount(m)})" for m in allowed)),
            _cel(f"mount the claim {SHARED_CLAIM} with the subPath {listed}").replace(
                _SOMEONE, '" + variables.member + "'
            ),
        ),
        (
            mounts_of_claim(SCRATCH_CLAIM, "m.?subPath.orValue('') == variables.member"),
            f"'mount the claim {SCRATCH_CLAIM} with the subPath ' + variables.member",
        ),
        (
            # With raw sockets, a pod could take another's address on its node.
            _each_container(
                "c.?securityContext.?capabilities.?drop.orValue([])"
                ".exists(d, d in ['ALL', 'NET_RAW'])"
            ),
            _cel("give each container securityContext.capabilities.drop: [NET_RAW]"),
        ),
    ]


def _for_members(kind: _Kind, plan: Plan) -> list[Policy]:
    """Pod Security refuses most of this too, but only once the job has taken its turn."""
    queues = {user: queue_of(plan.lab, user) for user in plan.lab.users}
    own_queue = f"{_cel(queues)}[?variables.member].orValue('{DEFAULT_QUEUE}')"
    kueues = f"!key.contains('kueue.x-k8s.io/') || key in {_cel([QUEUE_LABEL, PRIORITY_LABEL])}"
    volumes = "variables.pods.all(p, p.?volumes.orValue([]).all(v, {}))".format
    rules = [
        *kind.for_members,
        *(
            (
                f"{place}.all(key, key in {_cel(keys)})",
                f"'a member may not set ' + {place}.filter(key, !(key in {_cel(keys)}))[0]",
            )
            for place, keys in kind.members_fields.items()
        ),
        (
            f"variables.queue in ['{LOW_QUEUE}', {own_queue}]",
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
    may_be_urgent = [name for name, user in plan.lab.users.items() if user.high_priority]
    rules += [
        (
            f"variables.labels[?'{PRIORITY_LABEL}'].orValue('') != 'high'"
            + f" || variables.member in {_cel(may_be_urgent)}" * bool(may_be_urgent),
            "'high priority needs users.' + variables.member + '.high_priority in the lab file'",
        ),
        *_own_parts_only(),
    ]
    stopping = [
        (
            "!has(oldObject.metadata.ownerReferences)",
            _cel("this Job is a part of a RayJob; stop that"),
        ),
        (
            # Its cluster would run on, outside the queue and the time limit.
            "request.options.?propagationPolicy.orValue('') != 'Orphan'"
            " && !request.options.?orphanDependents.orValue(false)",
            _cel("a job's pods go with it: leave out --cascade=orphan"),
        ),
    ]
    jobs, stops = (f"members-{name}{kind.suffix}" for name in ("jobs", "stops"))
    return [
        Policy(jobs, kind.resource, "CREATE", _BY_A_MEMBER, rules, _MEMBER | kind.parts),
        Policy(stops, kind.resource, "DELETE", _BY_A_MEMBER, stopping),
    ]

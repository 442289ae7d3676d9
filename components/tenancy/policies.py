"""Rules that the API server itself applies where jobs run, as ValidatingAdmissionPolicies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pulumi

from zerolab.components.cluster.manifests import WHERE_JOBS_RUN, declare, manifest

_VERSION = "admissionregistration.k8s.io/v1"


@dataclass(frozen=True)
class Policy:
    """Every text in it is CEL."""

    name: str
    resource: tuple[str, str]
    """Its API group and its plural."""
    operations: str
    when: str
    rules: Sequence[tuple[str, str]]
    """What must hold, and the message if it does not."""
    variables: Mapping[str, str] = field(default_factory=dict)


def declare_policy(parent: pulumi.ComponentResource, policy: Policy) -> pulumi.Resource:
    name, (group, plural) = f"zerolab-{policy.name}", policy.resource
    rule = {"apiGroups": [group], "apiVersions": ["*"], "resources": [plural]}
    variables = [{"name": key, "expression": text} for key, text in policy.variables.items()]
    spec = {
        "failurePolicy": "Fail",
        "matchConstraints": {
            "namespaceSelector": WHERE_JOBS_RUN,
            "resourceRules": [{**rule, "operations": policy.operations.split()}],
        },
        "matchConditions": [{"name": "applies", "expression": policy.when}],
        "variables": variables or None,
        "validations": [
            {"expression": holds, "messageExpression": message, "reason": "Forbidden"}
            for holds, message in policy.rules
        ],
    }
    made = declare(parent, manifest(_VERSION, "ValidatingAdmissionPolicy", name, spec=spec))
    binding = {"policyName": name, "validationActions": ["Deny"]}
    body = manifest(_VERSION, "ValidatingAdmissionPolicyBinding", name, spec=binding)
    return declare(parent, body, depends_on=[made])

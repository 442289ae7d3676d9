"""Pods on the real device plugin and container toolkit, in a lab whose quota has four GPUs."""

import json
import re

from zerolab import versions


def _start(lab, name, gpus, **options):
    """Asks for every GPU by the variable, and for `gpus` of them by the quota."""
    container = {
        "name": name,
        "image": versions.RAY_IMAGE,
        "command": ["sleep", "infinity"],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}],
        "resources": {
            "requests": {"cpu": "10m"},
            "limits": {"memory": "64Mi", "nvidia.com/gpu": str(gpus)},
        },
    }
    spec = {"runtimeClassName": "nvidia", "terminationGracePeriodSeconds": 1}
    overrides = json.dumps({"spec": {**spec, "containers": [container]}})
    return lab.kubectl("run", name, "--image=a", f"--overrides={overrides}", **options)


def assert_pods_see_only_their_gpus(lab, asked):
    """`asked` has each pod's count. Together they are four, so a fifth must be refused."""
    for name, count in asked.items():
        _start(lab, name, count)
        lab.kubectl("wait", f"pod/{name}", "--for=condition=Ready", "--timeout=120s")
    devices = {name: lab.kubectl("exec", name, "--", "ls", "/dev").stdout for name in asked}
    assert {name: len(re.findall(r"nvidia\d", seen)) for name, seen in devices.items()} == asked
    assert "exceeded quota" in _start(lab, "fifth", 1, status=1).stderr
    lab.kubectl("delete", "pods", *asked)

"""A lab's member, who has only the package and a kubeconfig."""

import textwrap
from pathlib import Path

import pytest
import yaml
from lab_project import Project

from zerolab import versions
from zerolab.jobs.backends.cluster.job_objects import PLAIN_JOBS, RAYJOBS
from zerolab.kube import ApiError, Kube, path_of

DROPS = {"securityContext": {"capabilities": {"drop": ["NET_RAW"]}}}


class Member(Project):
    def __init__(self, lab, name):
        self.printed = lab.printed
        (home := lab.folder.with_name(f"home of {name}")).mkdir(exist_ok=True)
        self.folder, self.file = home, home / "config"
        lab.zerolab("access", "local", name, "--output", self.file, "--force")
        lab.secrets[name] = yaml.safe_load(self.file.read_text())["users"][0]["user"]["token"]
        path = f"{lab.programs}:/usr/bin:/bin"
        self.env = {"PATH": path, "HOME": str(home), "KUBECONFIG": str(self.file)}
        self.kube = Kube(str(self.file))
        self.namespace = f"zerolab-member-{name}"
        self.jobs = path_of(RAYJOBS, self.namespace)
        self.plain_jobs = path_of(PLAIN_JOBS, self.namespace)

    def write(self, name, content):
        """`content` is text, or a run's keys."""
        (file := Path(self.folder, name)).parent.mkdir(parents=True, exist_ok=True)
        text = textwrap.dedent(content) if isinstance(content, str) else yaml.safe_dump(content)
        file.write_text(text)
        return name

    def state(self, submission):
        return self.report("status", submission)["submissions"][0]

    def queue(self):
        return self.report("status", "--limit", "1")["queue"]


def refusal(member, method, path, body=None, **query):
    with pytest.raises(ApiError) as caught:
        member.kube.call(method, path, body, **query)
    assert caught.value.status == 403, caught.value.message
    return caught.value.message


def hand_made(name, gpus=0, labels=None, memory="256Mi", **spec):
    """A RayJob whose pods only sleep, so that nothing of Ray's ever starts."""

    def template(gpus):
        limits = {"memory": memory, "nvidia.com/gpu": str(gpus)}
        container = {
            "name": "ray",
            "image": versions.RAY_IMAGE,
            "command": ["sleep", "infinity"],
            "resources": {"requests": {"cpu": "10m"}, "limits": limits},
            **DROPS,
        }
        metadata = {"annotations": {"ray.io/overwrite-container-cmd": "true"}}
        pod = {"containers": [container], "terminationGracePeriodSeconds": 1}
        return {"metadata": metadata, "spec": pod}

    counts = dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), 1)
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": {"name": name, "labels": labels or {}},
        "spec": {
            "entrypoint": "true",
            "submissionMode": "HTTPMode",
            "shutdownAfterJobFinishes": True,
            "activeDeadlineSeconds": 600,
            "rayClusterSpec": {
                "rayVersion": versions.RAY,
                "headGroupSpec": {"rayStartParams": {}, "template": template(0)},
                "workerGroupSpecs": [
                    {"groupName": "a", **counts, "rayStartParams": {}, "template": template(gpus)}
                ],
            },
            **spec,
        },
    }


def plain_hand_made(name, gpus=0, labels=None, memory="256Mi", **spec):
    [group] = hand_made(name, gpus, memory=memory)["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    template = {"spec": group["template"]["spec"] | {"restartPolicy": "Never"}}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            "name": name,
            "labels": {"kueue.x-k8s.io/queue-name": "default", **(labels or {})},
        },
        "spec": {"suspend": True, "activeDeadlineSeconds": 600, "template": template, **spec},
    }

"""A lab's member, who has only the package and a kubeconfig."""

import textwrap
from pathlib import Path

import yaml
from lab_project import Project

from zerolab import versions
from zerolab.jobs.backends.cluster.job_objects import RAYJOBS
from zerolab.kube import Kube, path_of

JOBS = path_of(RAYJOBS, "ai-training")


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

    def write(self, name, content):
        """`content` is text, or a run's keys."""
        (file := Path(self.folder, name)).parent.mkdir(parents=True, exist_ok=True)
        text = textwrap.dedent(content) if isinstance(content, str) else yaml.safe_dump(content)
        file.write_text(text)
        return name

    def state(self, submission):
        return self.report("status", submission)["submissions"][0]


def hand_made(name, gpus=0, labels=None, memory="256Mi", **spec):
    """A RayJob whose pods only sleep, so that nothing of Ray's ever starts."""

    def template(gpus):
        limits = {"memory": memory, "nvidia.com/gpu": str(gpus)}
        container = {
            "name": "ray",
            "image": versions.RAY_IMAGE,
            "command": ["sleep", "infinity"],
            "resources": {"requests": {"cpu": "10m"}, "limits": limits},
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

"""Kubernetes' own times of pods, also of those that are deleted."""

import contextlib
import json
import threading
from datetime import datetime

from kubernetes.utils import parse_quantity
from lab_project import kill


@contextlib.contextmanager
def watching_pods(lab, namespace):
    """Yields a function that gives the CPU-hours of the pods which have started since."""
    kubectl = ("kubectl", "--kubeconfig", "/etc/kubernetes/admin.conf", "get", "--raw")
    path = f"/api/v1/namespaces/{namespace}/pods"
    version = lab.kube.call("GET", path)["metadata"]["resourceVersion"]
    command = ("sandbox", "exec", "--machine", "cp-1", "--", *kubectl)
    pods = {}

    def note(lines):
        for event in map(json.loads, lines):
            if event["type"] == "ADDED" or event["object"]["metadata"]["uid"] in pods:
                pods[event["object"]["metadata"]["uid"]] = event["object"]

    def hours(pod):
        [container], [status] = pod["spec"]["containers"], pod["status"]["containerStatuses"]
        times = pod["status"]["startTime"], status["state"]["terminated"]["finishedAt"]
        start, end = map(datetime.fromisoformat, times)
        cpu = float(parse_quantity(container["resources"]["requests"]["cpu"]))
        return cpu * (end - start).total_seconds() / 3600

    with lab.start("zerolab", *command, f"{path}?watch=1&resourceVersion={version}") as process:
        threading.Thread(target=note, args=(process.stdout,), daemon=True).start()
        try:
            yield lambda: sum(map(hours, pods.values()))
        finally:
            kill(process)

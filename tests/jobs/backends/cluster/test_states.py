import json
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from fake_jobs import ADMINISTRATOR, job_at, path_of_job

from zerolab.jobs.backends.cluster.states import look, remove_old_jobs
from zerolab.jobs.submissions import Ref
from zerolab.plan.published import RUN_LABEL, SUBMISSION_LABEL

REF = Ref("demo", "1")


class Cluster:
    """A RayJob whose head has been restarted that often, and an empty /shared."""

    user = "admin"

    def __init__(self, restarts):
        self.restarts, self.deleted, self.written = restarts, [], {}

    def find(self, path, method="GET", **_):
        self.deleted += [path] * (method == "DELETE")
        return job_at(path, jobDeploymentStatus="Initializing")

    def call(self, *_):
        return ADMINISTRATOR

    def items(self, *_):
        head = {
            "name": "ray",
            "restartCount": self.restarts,
            "state": {"waiting": {"message": "back-off"}},
            "lastState": {"terminated": {"reason": "Error", "exitCode": 1}},
        }
        pod = {
            "metadata": {"name": "head", "namespace": "ai-training"},
            "spec": {"nodeName": "cp-1"},
        }
        return [{**pod, "status": {"containerStatuses": [head]}}]

    def log(self, *_, previous):
        return "PermissionError: /tmp/ray" if previous else ""

    def tail(self, *_):
        return b""

    def write(self, path, text):
        self.written[path] = json.loads(text)


@pytest.mark.parametrize("restarts", [0, 2])
def test_a_pod_that_crashed_once_or_twice_gets_another_try(restarts):
    cluster = Cluster(restarts)
    state = look(cluster, cluster, REF)
    assert (state.status, state.message) == ("starting", "a pod cannot start: back-off")
    assert not cluster.deleted


def test_a_pod_that_keeps_crashing_fails_the_run_with_its_log_and_frees_the_quota():
    cluster = Cluster(3)
    state = look(cluster, cluster, REF)
    assert state.status == "failed"
    assert "exit code 1):\nPermissionError: /tmp/ray" in state.message
    assert cluster.deleted == [path_of_job(REF)]
    assert cluster.written[f"{REF.folder}/result.json"]["error"] == state.message


@pytest.mark.parametrize(
    ("state", "days", "by_hand", "goes"),
    [
        ("Failed", 8, False, True),
        ("Failed", 6, False, False),
        ("Failed", 8, True, False),
        ("Retrying", 8, False, False),
    ],
)
def test_a_job_goes_a_week_after_its_end_and_leaves_why_it_ended(state, days, by_hand, goes):
    ended = (datetime.now(UTC) - timedelta(days=days)).isoformat()
    labels = {} if by_hand else {RUN_LABEL: REF.run, SUBMISSION_LABEL: REF.id}
    status = {"jobDeploymentStatus": state, "endTime": ended, "message": "the head died"}
    job = job_at(path_of_job(REF), labels, **status)
    cluster = Cluster(0)
    cluster.items, cluster.stat = mock.Mock(side_effect=[[job], []]), REF.folder.__eq__
    remove_old_jobs(cluster, cluster, "ada")
    assert cluster.deleted == [path_of_job(REF)] * goes
    assert [result["error"] for result in cluster.written.values()] == ["the head died"] * goes

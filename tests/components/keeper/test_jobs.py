import math
import os

import pytest
from recorded import step_line, write_lines

from zerolab.components.addons.keeper.dead_ends import PATIENCE_S, DeadEnds
from zerolab.components.addons.keeper.jobs import end_by_pace, for_members

TOO_LARGE = "insufficient quota for pods in flavor zerolab, ... (21) > maximum capacity (9)"
WAITING = "insufficient unused quota for cpu in flavor zerolab, 1 more needed"
JOB = {
    "metadata": {"uid": "1", "name": "a", "namespace": "space"},
    "status": {"jobDeploymentStatus": "Suspended"},
}


def workload(message):
    reserved = {"type": "QuotaReserved", "status": "False", "message": message}
    metadata = {"name": "w", "resourceVersion": "5", "labels": {"kueue.x-k8s.io/job-uid": "1"}}
    return {"metadata": metadata, "status": {"conditions": [reserved]}}


@pytest.mark.parametrize(
    ("messages", "ended"),
    [
        ([TOO_LARGE, TOO_LARGE], True),
        (["LocalQueue member-ada doesn't exist"] * 2, True),
        ([WAITING, WAITING], False),
        ([TOO_LARGE, WAITING, TOO_LARGE], False),
    ],
)
def test_only_a_job_that_stays_hopeless_is_ended(messages, ended):
    keeper = DeadEnds()
    looks = [
        list(keeper.patches([(workload(message), JOB)], index * PATIENCE_S))
        for index, message in enumerate(messages)
    ]
    assert [len(patches) for patches in looks] == [0] * (len(messages) - 1) + [ended]


def test_members_see_a_jobs_size_and_nothing_of_what_it_runs():
    container = {"command": ["private"], "resources": {"limits": {"nvidia.com/gpu": "2"}}}
    pods = {"count": 3, "template": {"spec": {"containers": [container]}}}
    metadata = {**JOB["metadata"], "labels": {"a": "private"}, "annotations": {"a": "private"}}
    job = {"metadata": metadata, "spec": {"entrypoint": "private", "suspend": True}}
    listed = for_members({**workload(WAITING), "spec": {"podSets": [pods]}}, job, None)
    assert listed["gpus"] == 6 and WAITING in str(listed) and "private" not in str(listed)


def test_a_runs_end_follows_from_its_steps_since_it_was_admitted(tmp_path):
    write_lines(
        tmp_path / "metrics.jsonl", [step_line(n, 100, time=1000 + 2 * n) for n in range(1, 11)]
    )
    assert end_by_pace(tmp_path, 990, 1021) == 1200
    assert end_by_pace(tmp_path, 1500, 1501) == math.inf


@pytest.mark.parametrize(
    "content",
    [None, b"", b"\n[]\n1\n", b"\n" + b"[" * 5000 + b"\n"],
    ids=["pipe", "empty", "other", "deep"],
)
def test_nothing_in_the_place_of_its_metrics_stops_the_keeper(tmp_path, content):
    if content is None:
        os.mkfifo(tmp_path / "metrics.jsonl")
    else:
        (tmp_path / "metrics.jsonl").write_bytes(content)
    assert end_by_pace(tmp_path, 0, 1) == math.inf

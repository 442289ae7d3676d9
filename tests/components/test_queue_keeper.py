import pytest

from zerolab.components.addons.queue_keeper import PATIENCE_S, Keeper, for_members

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
    keeper = Keeper("space", "member-")
    looks = [
        list(keeper.patches([workload(message)], [JOB], index * PATIENCE_S))
        for index, message in enumerate(messages)
    ]
    assert [len(patches) for patches in looks] == [0] * (len(messages) - 1) + [ended]


def test_members_see_a_jobs_size_and_nothing_of_what_it_runs():
    container = {"command": ["private"], "resources": {"limits": {"nvidia.com/gpu": "2"}}}
    pods = {"count": 3, "template": {"spec": {"containers": [container]}}}
    metadata = {**JOB["metadata"], "labels": {"a": "private"}, "annotations": {"a": "private"}}
    job = {"metadata": metadata, "spec": {"entrypoint": "private", "suspend": True}}
    listed = for_members({**workload(WAITING), "spec": {"podSets": [pods]}}, job)
    assert listed["gpus"] == 6 and WAITING in str(listed) and "private" not in str(listed)

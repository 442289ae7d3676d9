import pytest

from zerolab.components.addons.queue_keeper import PATIENCE_S, Keeper

TOO_LARGE = "insufficient quota for pods in flavor zerolab, ... (21) > maximum capacity (9)"
WAITING = "insufficient unused quota for cpu in flavor zerolab, 1 more needed"
JOB = {"metadata": {"uid": "1", "name": "a"}, "status": {"jobDeploymentStatus": "Suspended"}}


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
    keeper = Keeper("space")
    looks = [
        list(keeper.patches([workload(message)], [JOB], index * PATIENCE_S))
        for index, message in enumerate(messages)
    ]
    assert [len(patches) for patches in looks] == [0] * (len(messages) - 1) + [ended]

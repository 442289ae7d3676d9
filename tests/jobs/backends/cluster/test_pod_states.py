from zerolab.jobs.backends.cluster.pod_states import trouble, why_failed

PULL = 'Back-off pulling image "example.org/ray:1"'


def pod(**container):
    container = {"state": {}, "lastState": {}, **container}
    return {"metadata": {"name": "worker"}, "status": {"containerStatuses": [container]}}


def test_an_image_that_cannot_be_pulled_has_a_remedy():
    said = trouble([pod(), pod(state={"waiting": {"message": PULL}})])
    assert said.startswith(f"a pod cannot start: {PULL}; check `image`")


def test_a_pod_that_was_killed_for_memory_is_named_until_it_is_back():
    killed = {"terminated": {"reason": "OOMKilled"}}
    assert "worker ran out of host memory" in trouble([pod(lastState=killed, ready=False)])
    assert trouble([pod(lastState=killed, ready=True)]) == ""


def test_a_job_that_never_started_is_explained_by_its_own_events():
    class Cluster:
        def items(self, _path):
            warnings = {"a-1-head": PULL, "b-2-head": "0/2 nodes are available"}
            return [
                {"type": "Warning", "involvedObject": {"name": name}, "message": message}
                for name, message in warnings.items()
            ]

    job = {
        "metadata": {"name": "a-1", "namespace": "b"},
        "status": {"reason": "PreRunningDeadlineExceeded"},
    }
    assert why_failed(Cluster(), job).startswith(
        f"its pods did not start within 30 minutes: {PULL}; check"
    )

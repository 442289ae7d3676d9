"""A node is drained and resumed, with a run on it and with none."""

import pytest
from drift_checks import drift
from reference import losses_in
from submitted import Submitted, unbroken


def test_every_command_knows_a_node_in_maintenance(lab, ada):
    assert (
        "did you mean worker-1" in lab.zerolab("node", "drain", "local", "worker1", status=2).stderr
    )
    assert list(lab.report("node", "drain", "local", "worker-1")["maintenance"]) == ["worker-1"]
    try:
        assert "worker-1 is in maintenance" in ada.zerolab("status").stdout
        assert "worker-1 is in maintenance" in lab.zerolab("verify", "local", status=1).stdout
        report = drift(lab, "clean")
        assert ["in maintenance" in warning["actual"] for warning in report["warnings"]] == [True]
        assert list(lab.report("node", "drain", "local", "cp-1")["maintenance"]) == [
            "cp-1",
            "worker-1",
        ]
        assert list(lab.report("node", "resume", "local", "cp-1")["maintenance"]) == ["worker-1"]
    finally:
        lab.zerolab("node", "resume", "local", "cp-1")
        assert lab.report("node", "resume", "local", "worker-1")["maintenance"] == {}
    assert not any(node["spec"].get("unschedulable") for node in lab.objects("nodes"))


def test_verify_fails_a_node_that_was_cordoned_by_hand(lab):
    lab.kubectl("cordon", "worker-1")
    try:
        assert "kubectl uncordon worker-1" in lab.zerolab("verify", "local", status=1).stdout
    finally:
        lab.kubectl("uncordon", "worker-1")


@pytest.mark.long
def test_a_run_survives_a_drain_with_the_losses_of_an_unbroken_run(lab):
    run = Submitted(lab, "drained")
    try:
        run.wait_for_start(1)
        waited = lab.zerolab("node", "drain", "local", "worker-1", "--timeout", "5s", status=1)
        assert "these still run: drained-" in waited.stderr
        said = lab.zerolab("node", "drain", "local", "cp-1", "--now").stderr
        step = int(said.partition("will go on from step ")[2].split()[0])
        assert lab.objects("pods", "-l", "ray.io/cluster") == []
        assert "in maintenance" in lab.report("status", "local")["queue"][0]["why"]
        other = lab.zerolab("train", "local", "sharded", "--detach")
        assert "cp-1, worker-1 are in maintenance" in other.stderr
        lab.zerolab("stop", "local", "sharded")
        for node in "worker-1", "cp-1":
            lab.zerolab("node", "resume", "local", node)
        run.wait_for_start(2)
    finally:
        lab.zerolab("stop", "local", run.id, status=None)
        for node in "worker-1", "cp-1":
            lab.zerolab("node", "resume", "local", node)
    assert run.starts() == [1, step + 1]
    losses = losses_in(run.folder / "metrics.jsonl")[: step + 5]
    assert losses == pytest.approx(unbroken(lab, step + 5, "drained"), abs=1e-4)

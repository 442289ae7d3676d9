"""One run loses a rank, a save, a pod, its head and a node, and is resumed on one worker."""

import time

import pytest
from lab_project import wait_until
from reference import losses_in
from submitted import Submitted, unbroken

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def run(lab):
    run = Submitted(lab, "mortal")
    try:
        run.wait_for_start(1)
        yield run
    finally:
        lab.zerolab("stop", "local", run.id, status=None)


def test_a_killed_rank(run):
    run.survives(run.ranks()[-1].kill)
    assert "starting again: rank" in run.log()


def test_a_process_that_is_killed_in_the_middle_of_a_save(run):
    def half_saved():
        return list(run.folder.glob("checkpoints/.partial-*/step-*/*.pt"))

    def kill_in_a_save():
        ranks, deadline = run.ranks(), time.monotonic() + 300
        while time.monotonic() < deadline:
            for rank in ranks:
                rank.suspend()
            if half_saved():
                break
            for rank in ranks:
                rank.resume()
            time.sleep(0.02)
        [left, *_] = half_saved()
        ranks[0].kill()
        ranks[1].resume()
        drafts.append(left.parents[1])

    drafts = []
    run.survives(kill_in_a_save)
    assert not drafts[0].exists()


def test_a_deleted_worker_pod(run):
    run.survives(lambda: run.delete("worker"))


def test_a_deleted_head(run):
    run.survives(lambda: run.delete("head"))


def test_a_node_that_loses_power(lab, run):
    run.survives(lambda: lab.on("worker-1", "systemctl", "reboot", "-ff", status=None))


def test_a_running_submission_cannot_be_resumed(lab, run):
    refused = lab.zerolab("train", "local", "alone", "--resume-from", run.id, status=1)
    assert "has not ended" in refused.stderr


def test_one_worker_resumes_it_and_all_losses_are_those_of_an_unbroken_run(lab, run):
    lab.zerolab("stop", "local", run.id)
    alone = Submitted(lab, "alone", "--resume-from", "mortal")
    try:
        alone.wait_for_start(1)
    finally:
        lab.zerolab("stop", "local", alone.id)
    [start] = alone.starts()
    assert "rank 0 of 1" in alone.log() and start > run.starts()[-1]
    losses = losses_in(alone.folder / "metrics.jsonl")[: start + 5]
    assert losses == pytest.approx(unbroken(lab, start + 5), abs=1e-4)


def test_a_worker_with_too_little_memory_is_explained(lab):
    report = lab.report("train", "local", "starved", status=1)
    assert "host memory" in report["message"] and "raise memory_per_worker" in report["message"]


def test_pods_that_no_node_takes_are_explained(lab):
    lab.kubectl("cordon", "cp-1", "worker-1")
    try:
        submitted = Submitted(lab, "alone")

        def message():
            return lab.report("status", "local", submitted.id)["submissions"][0]["message"]

        said = wait_until(lambda: "waiting for a node" in (text := message()) and text, "a reason")
        lab.zerolab("stop", "local", submitted.id)
    finally:
        lab.kubectl("uncordon", "cp-1", "worker-1")
    assert "unschedulable" in said and "zerolab verify" in said

import json
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

import pytest
from fake_jobs import ADMINISTRATOR, job_at, path_of_job
from recorded import shared_at, step_line, write_lines

from zerolab.errors import ZerolabError
from zerolab.jobs.backends.cluster.queue import Entry
from zerolab.jobs.backends.cluster.states import look, remove_old_jobs, stop
from zerolab.jobs.submissions import Ref, timestamp
from zerolab.plan.published import RUN_LABEL, SUBMISSION_LABEL

REF = Ref("demo", "20270101-000000-abcd")
SUBMITTED = 1_798_761_600


def pod(kind, started=SUBMITTED + 5, **container):
    labels = {"ray.io/cluster": "demo-a", "ray.io/node-type": kind}
    metadata = {"name": kind, "namespace": "ai-training", "labels": labels, "creationTimestamp": ""}
    running = {"state": {"running": {"startedAt": timestamp(started)}}, "lastState": {}}
    status = {
        "conditions": [{"type": "Ready", "status": str(not container)}],
        "containerStatuses": [{"name": "ray", "restartCount": 0, **running, **container}],
    }
    return {"metadata": metadata, "spec": {"nodeName": "cp-1"}, "status": status}


def crashing(restarts):
    last = {"terminated": {"reason": "Error", "exitCode": 1}}
    return pod(
        "head", restartCount=restarts, state={"waiting": {"message": "back-off"}}, lastState=last
    )


class Cluster:
    """A RayJob with a head and a worker, of which `pods` are there."""

    def __init__(self, *pods, suspend=False):
        self.pods, self.suspend, self.deleted = list(pods), suspend, []

    def find(self, path, method="GET", **_):
        self.deleted += [path] * (method == "DELETE")
        job, group = (
            job_at(path, jobDeploymentStatus="Running"),
            {"template": {"spec": {"containers": [{}]}}},
        )
        cluster = {"headGroupSpec": group, "workerGroupSpecs": [group]}
        return job | {"spec": {"rayClusterSpec": cluster, "suspend": self.suspend}}

    def call(self, *_):
        return ADMINISTRATOR

    def items(self, *_):
        return self.pods

    def log(self, *_, previous):
        return "PermissionError: /tmp/ray" if previous else ""


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / Path(REF.folder).relative_to("/shared")).mkdir(parents=True)
    return folder


@pytest.fixture
def files(tmp_path, folder):
    with shared_at(tmp_path) as files:
        yield files


@pytest.mark.parametrize("restarts", [0, 2])
def test_a_pod_that_crashed_once_or_twice_gets_another_try(files, restarts):
    state = look(cluster := Cluster(crashing(restarts)), files, REF)
    assert (state.status, state.message) == ("starting", "a pod cannot start: back-off")
    assert not cluster.deleted


def test_a_pod_that_keeps_crashing_fails_the_run_with_its_log_and_frees_the_quota(files, folder):
    state = look(cluster := Cluster(crashing(3)), files, REF)
    assert state.status == "failed"
    assert "exit code 1):\nPermissionError: /tmp/ray" in state.message
    assert cluster.deleted == [path_of_job(REF)]
    assert json.loads((folder / "result.json").read_text())["error"] == state.message


@pytest.mark.parametrize("result", ['{"status": "succeeded"}', "not JSON"])
def test_a_job_that_runs_on_after_writing_a_result_can_be_stopped(files, folder, result):
    (folder / "result.json").write_text(result)
    stop(cluster := Cluster(pod("head"), pod("worker")), files, REF)
    assert cluster.deleted == [path_of_job(REF)]
    assert (folder / "result.json").read_text() == result


@pytest.mark.parametrize("job", [None, job_at("demo", jobDeploymentStatus="Complete")])
def test_one_whose_job_has_ended_too_cannot(files, folder, job):
    (folder / "result.json").write_text('{"status": "succeeded"}')
    with pytest.raises(ZerolabError, match="has ended already: succeeded"):
        stop(mock.Mock(**{"find.return_value": job}), files, REF)


def happened(folder, *events):
    """After seven steps, with a checkpoint of the fifth."""
    write_lines(folder / "metrics.jsonl", map(step_line, range(1, 8)))
    (folder / "checkpoints/step-5").mkdir(parents=True)
    (folder / "checkpoints/step-5/complete").touch()
    lines = [{"time": SUBMITTED + at, "phase": phase, **dict(more)} for at, phase, *more in events]
    write_lines(folder / "events.jsonl", lines)


TRAINS = [(10, "starting its program"), (20, "training")]
AGAIN = (90, "starting the ranks", ("restart", {"step": 5, "cause": "rank 1 was killed"}))
WHOLE = pod("head"), pod("worker")


@pytest.mark.parametrize(
    ("events", "pods", "status", "message"),
    [
        (
            [(10, "starting its program"), (12, "loading the model")],
            WHOLE,
            "starting",
            "loading the model",
        ),
        (TRAINS, WHOLE, "running", ""),
        (TRAINS, WHOLE[:1], "restarting", "from step 5: "),
        (TRAINS, (pod("head", SUBMITTED + 60), WHOLE[1]), "restarting", "from step 5: "),
        ([*TRAINS, AGAIN], WHOLE, "restarting", "from step 5: starting the ranks"),
        ([*TRAINS, AGAIN, (99, "training")], WHOLE, "running", ""),
    ],
)
def test_only_a_run_that_trains_is_running_and_has_a_time_left(
    files, folder, events, pods, status, message
):
    happened(folder, *events)
    state = look(Cluster(*pods), files, REF)
    assert state.status == status and state.message.startswith(message)
    assert (state.seconds_left is not None) == (status == "running")
    assert len(state.as_json()["restarts"]) == (AGAIN in events)


def test_a_run_that_will_not_end_within_its_time_limit_says_so(files, folder):
    happened(folder, *TRAINS)
    write_lines(folder / "metrics.jsonl", [step_line(1, total=10**6)])
    job = (cluster := Cluster(*WHOLE)).find(path_of_job(REF))
    job["spec"]["activeDeadlineSeconds"], job["status"]["startTime"] = 7200, timestamp(time.time())
    cluster.find = lambda *_: job
    assert "time limit will end it in 2h" in look(cluster, files, REF).message


def test_a_preempted_run_says_so_and_its_time_without_pods_counts_as_waiting(
    files, folder, monkeypatch
):
    happened(folder, *TRAINS, (50, "waiting"))
    monkeypatch.setattr(time, "time", lambda: SUBMITTED + 100)
    start = timestamp(SUBMITTED + 600)
    entry = Entry("", "", "", REF.id, "preempted", "low", 1, "", 1, "1 job is ahead of it", start)
    told = look(Cluster(suspend=True), files, REF, [entry]).as_json()
    keys = "status", "waited_s", "elapsed_s", "estimated_start", "left_s"
    assert [told[key] for key in keys] == ["preempted", 60, 40, start, None]
    assert told["message"] == "waiting to go on from step 5: 1 job is ahead of it"


@pytest.mark.parametrize(
    ("state", "days", "by_hand", "goes"),
    [
        ("Failed", 8, False, True),
        ("Failed", 6, False, False),
        ("Failed", 8, True, False),
        ("Retrying", 8, False, False),
    ],
)
def test_a_job_goes_a_week_after_its_end_and_leaves_why_it_ended(
    files, folder, state, days, by_hand, goes
):
    ended = (datetime.now(UTC) - timedelta(days=days)).isoformat()
    labels = {} if by_hand else {RUN_LABEL: REF.run, SUBMISSION_LABEL: REF.id}
    status = {"jobDeploymentStatus": state, "endTime": ended, "message": "the head died"}
    cluster = Cluster()
    cluster.items = mock.Mock(side_effect=[[job_at(path_of_job(REF), labels, **status)], []])
    remove_old_jobs(cluster, files, "ada")
    assert cluster.deleted == [path_of_job(REF)] * goes
    errors = [json.loads(file.read_text())["error"] for file in folder.glob("result.json")]
    assert errors == ["the head died"] * goes

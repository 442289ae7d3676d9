"""The order in which the real Kueue and KubeRay run jobs."""

import contextlib
import json
import re
import shutil
import time
from datetime import datetime
from pathlib import Path

import pytest
import receiver
from drift_checks import drift
from lab_project import wait_until
from members import hand_made, plain_hand_made
from pod_times import watching_pods
from reference import SETTINGS, losses_in
from submitted import unbroken
from wheels import write_wheel

from zerolab.jobs.backends.cluster.connect import file_pod
from zerolab.kube import ApiError

# Says when it ran. It ends once each of its arguments names a file that exists.
SCRIPT = """
    import json, os, sys, time
    from pathlib import Path

    import ray

    began = time.time()
    Path(sys.argv[1]).touch()
    while not all(map(os.path.exists, sys.argv[2:])):
        time.sleep(0.5)
    record = {"began": began, "ended": time.time(), "arguments": sys.argv[1:]}
    if Path("extra-1.0-py3-none-any.whl").exists():
        record["extra"] = ray.get(ray.remote(lambda: __import__("extra").WORD).remote())
    Path(os.environ["ZEROLAB_OUTPUT"], "ran.json").write_text(json.dumps(record))
"""
HALF = {"workers": 1, "memory_per_worker": "5Gi", "cpu_per_worker": "300m"}
WHOLE = {"workers": 2}


def submit(member, name, size, *arguments, **keys):
    member.write(f"{name}/job.py", SCRIPT)
    begun = f"/shared/common/{member.namespace.rpartition('-')[2]}/{name}"
    run = {"name": name, "script": "job.py", "args": [begun, *arguments], **size}
    file = member.write(f"{name}/run.yaml", run | keys)
    return member.report("submit", file, "--detach")["submission"]


def record(member, submission):
    report = member.report("train", submission, "--attach")
    member.zerolab("get", f"{report['model_path']}/ran.json", "--force")
    return json.loads((member.folder / "ran.json").read_text())


def hold(member, name, memory, **options):
    member.kube.call("POST", member.plain_jobs, plain_hand_made(name, memory=memory, **options))


def release(member, name):
    member.kube.call("DELETE", f"{member.plain_jobs}/{name}", propagationPolicy="Background")


def wait_for_queue(member, *expected):
    """Those that are admitted, in any order, and then the names of those that wait."""

    def now():
        entries = member.queue()
        names = [entry["run"] or entry["job"] for entry in entries]
        admitted = sum(entry["position"] is None for entry in entries)
        return set(names[:admitted]), *names[admitted:]

    deadline = time.monotonic() + 90
    while now() != expected and time.monotonic() < deadline:
        time.sleep(1)
    assert now() == expected


def by_past_use(ada, ben):
    used = ada.report("usage")["members"]
    return (ada, ben) if used["ada"]["cpu_hours"] <= used["ben"]["cpu_hours"] else (ben, ada)


def test_who_has_used_less_starts_first_and_a_small_job_fills_a_gap(ada, ben):
    """These jobs ask for next to no CPU, so that their own use does not change the order."""
    light, heavy = by_past_use(ada, ben)
    hold(heavy, "first", "6Gi")
    wait_for_queue(ada, {"first"})
    hold(heavy, "old", "18Gi")
    time.sleep(1)  # Kubernetes counts in seconds
    hold(light, "young", "18Gi")
    wait_for_queue(ada, {"first"}, "young", "old")
    hold(heavy, "filler", "256Mi")
    wait_for_queue(ada, {"first", "filler"}, "young", "old")

    for name in "filler", "first":
        release(heavy, name)
    wait_for_queue(ada, {"young"}, "old")
    release(light, "young")
    wait_for_queue(ada, {"old"})
    release(heavy, "old")


def test_a_high_job_starts_first_and_none_that_could_delay_it_passes(lab, ada, ben):
    """But for its priority, it would come after the older job of the member who has used less."""
    light, heavy = by_past_use(ada, ben)
    heavy.kube.call("POST", heavy.jobs, hand_made("by-hand", memory="3Gi"))
    hold(heavy, "small", "256Mi")
    wait_for_queue(ada, {"by-hand", "small"})
    hold(light, "earlier", "18Gi")
    wait_for_queue(ada, {"by-hand", "small"}, "earlier")

    urgent = submit(ben, "urgent", WHOLE, priority="high")
    # It would fit now, but could delay the urgent one.
    hold(heavy, "slow", "6Gi", activeDeadlineSeconds=7200)
    wait_for_queue(ada, {"by-hand", "small"}, "urgent", "earlier", "slow")
    text = ada.zerolab("status").stdout
    assert "2 jobs are ahead of it" in text and "4 of 10 pods" in text
    state = ben.state(urgent)
    assert (state["status"], state["elapsed_s"]) == ("queued", None) and state["waited_s"]
    # When the time limit of the jobs in its way is up.
    assert 300 < datetime.fromisoformat(state["estimated_start"]).timestamp() - time.time() < 660
    assert lab.objects("pods", "-A", "-l", f"zerolab.io/submission={urgent}") == []
    assert drift(lab, "clean")["steps"] == []
    assert urgent in ada.zerolab("stop", urgent, status=2).stderr
    with pytest.raises(ApiError, match="orphan"):
        heavy.kube.call("DELETE", f"{heavy.jobs}/by-hand", propagationPolicy="Orphan")

    for name in "slow", "small":
        release(heavy, name)
    heavy.kube.call("DELETE", f"{heavy.jobs}/by-hand", propagationPolicy="Background")
    wait_for_queue(ada, {"urgent"}, "earlier")
    assert record(ben, urgent)["ended"]
    wait_for_queue(ada, {"earlier"})
    release(light, "earlier")


def test_a_preempted_run_ends_like_an_unbroken_one_and_is_told_and_accounted_for(lab, ada, ben):
    shutil.copytree(lab.folder / "tiny", ada.folder / "tiny", dirs_exist_ok=True)
    shutil.copy(lab.folder / "rows.jsonl", ada.folder)
    # Only the preemption saves a checkpoint, and a restart that counted would end it.
    run = {"model": "./tiny", "data": "rows.jsonl", **SETTINGS, "workers": 1, "priority": "low"}
    run |= {"steps": 10**6, "checkpoint_steps": 10**6, "max_restarts": 0}
    run |= {"warmup_steps": 0, "decay": "constant"}
    pods = f"/api/v1/namespaces/{ada.namespace}/pods"
    wait_until(
        lambda: sum(p["status"]["phase"] == "Running" for p in ada.kube.items(pods)) == 1,
        "earlier pods to go",
    )
    before = ada.report("usage")["members"]["ada"]
    with watching_pods(lab, ada.namespace) as cpu_hours, told_by_webhook(lab, ada) as titles:
        which = ada.report("submit", ada.write("meek.yaml", run), "--detach")["submission"]
        wait_until(lambda: ada.state(which)["steps"], "a step")
        hold(ben, "large", "18Gi")
        wait_until(lambda: "waiting to go on" in ada.state(which)["message"], "its checkpoint")
        state = ada.state(which)
        assert state["status"] == "preempted" and f"step {state['steps']}:" in state["message"]
        assert re.search(rf"{which} +preempted", ada.zerolab("status").stdout)
        wait_for_queue(ada, {"large"}, "meek")
        release(ben, "large")
        wait_until(lambda: ada.state(which)["status"] == "restarting", "its turn")
        wait_until(lambda: ada.state(which)["steps"] > state["steps"] + 5, "more steps")
        assert (resumed := ada.state(which))["status"] == "running", resumed["message"]
        stopped = ada.report("stop", which)
        wait_until(
            lambda: not ada.kube.items(pods, f"zerolab.io/submission={which}"), "its pods to go"
        )
        wait_until(lambda: len(titles()) == 5, "the messages", 60)
        after = ada.report("usage")["members"]["ada"]
        assert after["cpu_hours"] - before["cpu_hours"] == pytest.approx(cpu_hours(), rel=0.02)
        events = "has started", "was preempted", "has started", "stopped"
        assert titles() == ["zerolab: test", *(f"zerolab: meek {event}" for event in events)]
    assert after["jobs"] == before["jobs"] + 1
    assert [(r["step"], r["cause"]) for r in stopped["restarts"]] == [
        (state["steps"], "it was preempted")
    ]
    ada.zerolab("get", stopped["metrics_path"], "--force")
    keys = {key: run[key] for key in ("warmup_steps", "decay")}
    whole = unbroken(lab, stopped["steps"], "alone", workers=1, **keys)
    assert losses_in(ada.folder / "metrics.jsonl") == pytest.approx(whole, abs=1e-4)
    refused = ada.zerolab("put", "rows.jsonl", "/shared/common/.lab/usage/", status=1)
    assert "only its owner" in refused.stderr


@pytest.mark.long
def test_a_preempted_script_begins_again_although_its_old_head_sees_the_workers_go(ada, ben):
    whole = {"workers": 1, "priority": "low", "max_restarts": 0}
    which = submit(ada, "patient", whole, "/shared/data/go")
    wait_until(lambda: "patient" in ada.zerolab("ls", "common/ada").stdout, "the script")
    hold(ben, "large", "18Gi")
    wait_for_queue(ada, {"large"}, "patient")
    pods = f"/api/v1/namespaces/{ada.namespace}/pods"
    wait_until(lambda: not ada.kube.items(pods, f"zerolab.io/submission={which}"), "its pods to go")
    assert ada.state(which)["status"] == "preempted"
    released = time.time()
    release(ben, "large")
    ada.zerolab("put", ada.write("go", ""))
    assert record(ada, which)["began"] > released


@contextlib.contextmanager
def told_by_webhook(lab, member):
    """The receiver is in the member's own file pod, and writes to their folder."""
    name, url = member.namespace.rpartition("-")[2], "json://127.0.0.1:8099"
    got = (
        lab.folder / f".zerolab/sandbox/local/exports/10.200.0.10/zerolab/shared/members/{name}/got"
    )
    script = 'python -c "$0" 127.0.0.1 8099 >/shared/got 2>&1 & echo $!'

    def run(*command):
        with member.kube.execute(
            member.namespace, file_pod(member.kube, name), command, False
        ) as ran:
            return ran.finish()[1]

    assert "could not deliver" in member.zerolab("notify", url, status=3).stderr
    process = run("sh", "-c", script, Path(receiver.__file__).read_text())
    try:
        wait_until(lambda: not member.zerolab("notify", url, status=None).returncode, "it", 30)
        yield lambda: [json.loads(line)[1]["title"] for line in got.read_text().splitlines()]
    finally:
        member.zerolab("notify", "--off")
        run("kill", process)


def test_two_halves_run_together_behind_an_invalid_job_with_their_arguments_and_pip(ada, ben):
    invalid = hand_made("invalid", runtimeEnvYAML="{")
    invalid["spec"]["rayClusterSpec"]["workerGroupSpecs"][0] |= {"replicas": 8, "maxReplicas": 8}
    ada.kube.call("POST", ada.jobs, invalid)

    (ada.folder / "left").mkdir(exist_ok=True)
    wheel = write_wheel(ada.folder / "left", "extra", "WORD = 'installed'")
    awkward = "/shared/a 'b' \"c\" $(touch pwned) $HOME"
    ada.zerolab("put", ada.write("mark", ""), awkward, "--force")
    # Neither ends before the other has begun.
    left = submit(ada, "left", HALF, "/shared/common/ben/right", awkward, pip=[f"./{wheel.name}"])
    right = submit(ben, "right", HALF, "/shared/common/ada/left")
    mine = record(ada, left)
    assert (mine["arguments"][-1], mine["extra"]) == (awkward, "installed")
    assert record(ben, right)["began"] < mine["ended"]
    assert ada.kube.call("DELETE", f"{ada.jobs}/invalid")["status"]


@pytest.mark.long
def test_a_job_that_can_never_start_leaves_the_head_of_the_line(ada):
    # Too many pods, which the API server's rules do not add up.
    crowd = hand_made("crowd")
    crowd["spec"]["rayClusterSpec"]["workerGroupSpecs"][0] |= {"replicas": 20, "maxReplicas": 20}
    for job in crowd, hand_made("modest"):
        ada.kube.call("POST", ada.jobs, job)
    wait_until(lambda: [(e["job"], e["position"]) for e in ada.queue()] == [("modest", None)], "it")
    assert "can never start" in ada.kube.call("GET", f"{ada.jobs}/crowd")["status"]["message"]
    for name in "crowd", "modest":
        ada.kube.call("DELETE", f"{ada.jobs}/{name}")

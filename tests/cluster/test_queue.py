"""The order in which the real Kueue and KubeRay run jobs."""

import itertools
import json

import pytest
from drift_checks import drift
from lab_project import wait_until
from members import hand_made, plain_hand_made
from wheels import write_wheel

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


def test_three_whole_jobs_run_one_at_a_time_by_priority_and_then_by_age(lab, ada, ben):
    ada.kube.call("POST", ada.jobs, hand_made("by-hand", memory="3Gi"))
    wait_until(lambda: ada.queue()[0]["position"] is None, "a hand-made job to be let in", 60)
    old = submit(ada, "old", WHOLE)
    young = submit(ben, "young", WHOLE)
    urgent = submit(ben, "urgent", WHOLE, priority="high")
    # It would fit beside the first, but it is behind the others.
    ben.kube.call("POST", ben.plain_jobs, plain_hand_made("small"))

    wait_until(
        lambda: len(found := ada.queue()) == 5 and "other jobs hold" in found[1]["why"],
        "Kueue's answer",
        60,
    )
    assert [(e["run"] or e["job"], e["user"], e["position"]) for e in ada.queue()] == [
        ("by-hand", "ada", None),
        ("urgent", "ben", 1),
        ("old", "ada", 2),
        ("young", "ben", 3),
        ("small", "ben", 4),
    ]
    text = ada.zerolab("status").stdout
    assert "2 jobs are ahead of it" in text and "3 of 10 pods" in text
    for submission in old, young, urgent:
        assert lab.objects("pods", "-A", "-l", f"zerolab.io/submission={submission}") == []
    assert drift(lab, "clean")["steps"] == []
    assert young in ada.zerolab("stop", young, status=2).stderr
    with pytest.raises(ApiError, match="orphan"):
        ada.kube.call("DELETE", f"{ada.jobs}/by-hand", propagationPolicy="Orphan")

    ben.kube.call("DELETE", f"{ben.plain_jobs}/small", propagationPolicy="Background")
    ada.kube.call("DELETE", f"{ada.jobs}/by-hand", propagationPolicy="Background")
    records = [record(ben, urgent), record(ada, old), record(ben, young)]
    assert all(one["ended"] < next_["began"] for one, next_ in itertools.pairwise(records))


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

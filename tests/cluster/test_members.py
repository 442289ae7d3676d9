"""What a member can do with only the package and a kubeconfig, and what they cannot."""

import json
import shutil

import pytest
from lab_project import UP, wait_until
from labs import ROOT
from members import Member, hand_made, plain_hand_made, refusal
from reference import SETTINGS, losses_in, train_plainly

from zerolab.jobs.backends.cluster.job_objects import is_active, job_name
from zerolab.kube import path_of

SPACE = "ai-training"
OWN = "zerolab-member-ada"
AWKWARD = "a 'b' \"c\" $(touch pwned) $HOME"


@pytest.fixture(scope="module")
def trained(lab, ada):
    shutil.copytree(lab.folder / "tiny", ada.folder / "tiny", dirs_exist_ok=True)
    shutil.copy(lab.folder / "rows.jsonl", ada.folder / f"{AWKWARD}.jsonl")
    [data] = ada.report("put", f"{AWKWARD}.jsonl", "--force")["files"]
    run = {"model": "./tiny", "data": data, **SETTINGS, "checkpoint_steps": 2, "workers": 1}
    return ada.report("submit", ada.write("mine.yaml", run))


def test_a_member_puts_data_submits_a_run_and_gets_the_model(lab, ada, trained):
    assert not shutil.which("pulumi", path=ada.env["PATH"])
    assert (trained["status"], trained["run"], trained["steps"]) == ("succeeded", "mine", 6)
    ada.zerolab("get", trained["model_path"], "--force")
    ada.zerolab("get", trained["metrics_path"], "--force")
    assert (ada.folder / "model/model.safetensors").stat().st_size
    losses, _ = train_plainly(lab.folder / "tiny", lab.folder / "rows.jsonl")
    assert losses_in(ada.folder / "metrics.jsonl") == pytest.approx(losses, abs=1e-4)
    assert "step 6/6" in ada.zerolab("logs", "mine").stdout
    assert ada.report("report")["submission"] == trained["submission"]
    assert ada.state("mine")["user"] == "ada"
    assert "mine" in ada.zerolab("ls", "local", "runs").stdout


def test_a_run_that_has_done_all_its_steps_is_not_resumed(ada, trained):
    assert "raise `steps`" in ada.zerolab("submit", "mine.yaml", "--resume", status=1).stderr


def test_checkpoints_are_listed_and_go_only_when_their_owner_asks(ada, trained):
    which = trained["submission"]
    listed = ada.report("checkpoints", which)["checkpoints"]
    assert len(listed) == 2 and all(c["size_bytes"] > 10**5 for c in listed)
    assert "--yes" in ada.zerolab("checkpoints", which, "--prune", status=2).stderr
    assert not ada.report("checkpoints", "--prune", "--older-than", "1d", "--yes")["deleted"]
    assert len(ada.report("checkpoints", which, "--prune", "--yes")["deleted"]) == 2
    assert ada.report("checkpoints", which)["checkpoints"] == []
    assert ada.report("ls", trained["model_path"])["entries"]


@pytest.fixture(scope="module")
def a_year_on(lab, ada, trained):
    """The example script's run, submitted when `trained` seems to have ended long ago."""
    job = job_name("mine", trained["submission"])
    wait_until(lambda: not is_active(ada.kube.find(f"{ada.jobs}/{job}")), "the end of the RayJob")
    ended = {"status": {"endTime": "2025-01-01T00:00:00Z"}}
    lab.kube.merge(f"{ada.jobs}/{job}/status", ended)
    shutil.copytree(ROOT / "examples/own-script", ada.folder / AWKWARD, dirs_exist_ok=True)
    return ada.report("submit", f"{AWKWARD}/run.yaml")


def test_an_old_job_goes_with_the_next_submission_and_its_record_stays(ada, trained, a_year_on):
    which = trained["submission"]
    assert ada.kube.find(f"{ada.jobs}/{job_name('mine', which)}") is None
    assert ada.state(which)["status"] == "succeeded"
    assert "step 6/6" in ada.zerolab("logs", which).stdout


def test_the_example_script_trains_on_two_pods(ada, a_year_on):
    report = a_year_on
    assert report["status"] == "succeeded"
    log = ada.zerolab("logs", report["submission"]).stdout
    first, last = (float(log.split(f"step {n} on 2 ranks: loss ")[1].split()[0]) for n in (1, 20))
    assert last < first / 2
    ada.zerolab("get", report["model_path"], "--force")
    assert (ada.folder / "output/model.pt").stat().st_size
    assert "0 steps" not in ada.zerolab("report", "own-script").stdout


def test_a_run_that_could_never_start_is_refused_and_nothing_is_submitted(ada):
    before = ada.report("status")["submissions"]
    run = {"name": AWKWARD, "script": "a.py", "memory_per_worker": "1Ti", "time_limit": "3h"}
    problems = ada.report("submit", ada.write("large.yaml", run), status=1)["problems"]
    assert sorted(p["path"] for p in problems) == ["memory_per_worker", "name", "time_limit"]
    assert ada.report("status")["submissions"] == before


@pytest.mark.parametrize(
    "run", [{"script": "trian.py"}, {"model": "./tiny", "data": "/shared/nope.jsonl"}], ids=str
)
def test_a_dry_run_refuses_what_a_submission_would(ada, trained, run):
    refused = ada.zerolab("submit", ada.write("typo.yaml", run), "--dry-run", status=1)
    assert "there is no file" in refused.stderr


KUEUE = "kueue.x-k8s.io/v1beta2"


@pytest.mark.parametrize(
    "path",
    [
        path_of("resourcequotas", SPACE, "ai-training-quota"),
        path_of("configmaps", SPACE, "deepspeed-config"),
        path_of("configmaps", SPACE, "lab-limits"),
        path_of("configmaps", SPACE, "run-demo"),
        path_of(f"{KUEUE}/localqueues", OWN, "default"),
        path_of(f"{KUEUE}/workloads", OWN, "any"),
        path_of(f"{KUEUE}/clusterqueues", None, "zerolab-default"),
        path_of(f"{KUEUE}/cohorts", None, "zerolab"),
        path_of("configmaps", SPACE, "lab-queue"),
        path_of("namespaces", None, OWN),
        path_of("apps/v1/deployments", OWN, "zerolab-files"),
        path_of("networking.k8s.io/v1/networkpolicies", OWN, "own-pods-only"),
        path_of("rbac.authorization.k8s.io/v1/rolebindings", OWN, "zerolab-member"),
    ],
)
@pytest.mark.parametrize("method", ["PUT", "PATCH", "DELETE"])
def test_a_member_cannot_change_what_the_stack_published(ada, path, method):
    assert "cannot" in refusal(ada, method, path, {})


def test_a_member_reaches_only_their_namespace_and_makes_only_jobs(ada):
    for path in path_of("nodes"), path_of("pods", "zerolab-system"), path_of("secrets", SPACE):
        assert "cannot list" in refusal(ada, "GET", path)
    pod = {"metadata": {"name": "a"}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
    pod["spec"]["containers"][0]["securityContext"] = {"privileged": True}
    for kind in "pods", "services", "ray.io/v1/rayclusters", "persistentvolumeclaims":
        assert "cannot create" in refusal(ada, "POST", path_of(kind, OWN), pod)
    for jobs in ada.jobs, ada.plain_jobs:
        assert "cannot patch" in refusal(ada, "PATCH", f"{jobs}/any", {})
    account = {"name": "a", "annotations": {"kubernetes.io/service-account.name": "default"}}
    token = {"metadata": account, "type": "kubernetes.io/service-account-token"}
    assert "token" in refusal(ada, "POST", path_of("secrets", OWN), token)


def mounting(source):
    return {"pod": {"volumes": [{"name": "a", **source}]}}


def claiming(**mount):
    mounts = {"volumeMounts": [{"name": "a", "mountPath": "/a", **mount}]}
    return {**mounting({"persistentVolumeClaim": {"claimName": "shared"}}), "container": mounts}


def with_security(**context):
    return {"container": {"securityContext": {"capabilities": {"drop": ["ALL"]}, **context}}}


@pytest.mark.parametrize("kind", ["RayJob", "Job"])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (claiming(), "subPath members/ada"),
        (claiming(subPath="members/ben"), "subPath"),
        (claiming(subPathExpr="members/$(WHO)"), "subPath"),
        (claiming(subPath="models"), "models (readOnly)"),
        (claiming(subPath="common/ben"), "subPath"),
        ({"container": {"securityContext": {}}}, "NET_RAW"),
        ({"labels": {"kueue.x-k8s.io/priority-class": "high"}}, "users.ada.high_priority"),
        (with_security(privileged=True), "privileged"),
        (with_security(capabilities={"add": ["SYS_ADMIN"], "drop": ["ALL"]}), "capabil"),
        ({"container": {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]}}, "NVIDIA"),
        (mounting({"hostPath": {"path": "/"}}), "host path"),
        (mounting({"nfs": {"server": "10.200.0.10", "path": "/"}}), "host path"),
        (mounting({"persistentVolumeClaim": {"claimName": "environments"}}), "readOnly"),
        ({"pod": {"hostPID": True}}, "hostPID"),
        ({"pod": {"priorityClassName": "system-node-critical"}}, "priorityClassName"),
        ({"spec": {"managedBy": "kueue.x-k8s.io/multikueue"}}, "may not set managedBy"),
        ({"labels": {"zerolab.io/user": "ben"}}, "must be ada"),
        ({"labels": {"kueue.x-k8s.io/prebuilt-workload-name": "a"}}, "only its priority"),
        # These hold for the administrator too.
        ({"labels": {"kueue.x-k8s.io/priority-class": "urgent"}}, "low, normal or high"),
        ({"labels": {"kueue.x-k8s.io/queue-name": "low"}}, "priority-class to low"),
        ({"labels": {"zerolab.io/ended": "true"}}, "remove its label"),
        ({"spec": {"activeDeadlineSeconds": 7201}}, "may run for 2h"),
        ({"container": {"resources": {"limits": {"cpu": 1, "memory": "90Gi"}}}}, "of memory"),
        ({"container": {"resources": {"limits": {"cpu": 4, "memory": "1Gi"}}}}, "0m CPU"),
        ({"container": {"resources": {}}}, "give each container"),
        ({"gpus": 1}, "1 GPUs, and the lab has 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_api_server_refuses_a_members_job_that(ada, kind, change, words):
    make, jobs = (hand_made, ada.jobs) if kind == "RayJob" else (plain_hand_made, ada.plain_jobs)
    ada.kube.call("POST", jobs, make("a"), dryRun="All")
    job = make("a", change.get("gpus", 0), change.get("labels"), **change.get("spec", {}))
    [group] = job["spec"].get("rayClusterSpec", {}).get("workerGroupSpecs", [job["spec"]])
    group["template"]["spec"] |= change.get("pod", {})
    group["template"]["spec"]["containers"][0] |= change.get("container", {})
    assert words in refusal(ada, "POST", jobs, job, dryRun="All")


@pytest.mark.parametrize(
    ("spec", "group", "words"),
    [
        ({"ttlSecondsAfterFinished": 60}, {}, "ttlSecondsAfterFinished"),
        ({"submissionMode": "K8sJobMode"}, {}, "submitterPodTemplate"),
        ({}, {"replicas": 90, "maxReplicas": 90}, "23296Mi of memory"),
        ({}, {"minReplicas": 2, "maxReplicas": 2}, "minReplicas"),
    ],
)
def test_the_api_server_refuses_a_rayjob_that(ada, spec, group, words):
    job = hand_made("a", **spec)
    job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0] |= group
    assert words in refusal(ada, "POST", ada.jobs, job, dryRun="All")


def test_a_plain_job_cannot_pass_the_queue(ada):
    assert "suspend" in refusal(ada, "POST", ada.plain_jobs, plain_hand_made("a", suspend=False))
    (unqueued := plain_hand_made("a"))["metadata"]["labels"] = {}
    assert "queue-name" in refusal(ada, "POST", ada.plain_jobs, unqueued)


def test_a_member_who_leaves_is_saved_and_locked_out_and_a_namesake_inherits_nothing(lab):
    with lab.edited("      ada: {}\n", "      ada: {}\n      cyd: {secrets: [hf_token]}\n"):
        assert "pulumi up" in lab.zerolab("access", "local", "cyd", status=1).stderr
        lab.pulumi(*UP)
        cyd = Member(lab, "cyd")
        assert cyd.file.stat().st_mode & 0o077 == 0
        assert cyd.report("secret")["secrets"] == {"hf_token": "lab"}
        shutil.copytree(lab.folder / "tiny", cyd.folder / "tiny", dirs_exist_ok=True)
        [data] = cyd.report("put", lab.folder / "rows.jsonl")["files"]
        cyd.zerolab("share", data)
        run = {"model": "./tiny", "data": data, **SETTINGS, "workers": 1}
        run |= {"steps": 10**6, "checkpoint_steps": 10**6}
        which = cyd.report("submit", cyd.write("long.yaml", run), "--detach")["submission"]
        shared = lab.folder / ".zerolab/sandbox/local/exports/10.200.0.10/zerolab/shared"
        metrics = shared / f"members/cyd/runs/long/{which}/metrics.jsonl"
        wait_until(lambda: metrics.exists() and metrics.stat().st_size, "a step")
    previewed = lab.pulumi("preview").stdout
    assert all(word in previewed for word in ("cyd leaves", job_name("long", which), "rows.jsonl"))
    lab.pulumi(*UP)
    [kept] = shared.glob("former-members/cyd-*")
    folder = kept / f"private/runs/long/{which}"
    assert json.loads((folder / "result.json").read_text())["status"] == "stopped"
    assert list(folder.glob("checkpoints/*")) and (kept / "common/rows.jsonl").exists()
    assert not list(shared.glob("*/cyd"))
    cyd.zerolab("ls", status=1)
    assert "not among the users" in lab.zerolab("access", "local", "cyd", status=1).stderr
    lab.kubectl("create", "serviceaccount", "member-cyd", "--namespace=zerolab-system")
    # The API server remembers a token for ten seconds, though not its rights.
    wait_until(lambda: "revoked" in cyd.zerolab("ls", status=1).stderr, "the token's end", 60)
    lab.kubectl("delete", "serviceaccount", "member-cyd", "--namespace=zerolab-system")

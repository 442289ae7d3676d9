"""Two members try each other's files, pods and secrets: by zerolab, by the API, and from a job."""

import json
import shutil

import pytest
from lab_project import kill, wait_until
from labs import write_rows
from members import hand_made, plain_hand_made, refusal
from reference import SETTINGS, losses_in, train_plainly

from zerolab.errors import UnreachableError
from zerolab.jobs.backends.cluster.connect import open_files
from zerolab.kube import path_of

TOKEN = "hf_only_adas_own_token"


@pytest.fixture(scope="module")
def story(lab, ada, ben):
    """Each queues a run on a train.jsonl, which is then replaced. Both wait behind a third job."""
    ada.kube.call("POST", ada.jobs, hand_made("in-the-way", memory="7Gi"))
    wait_until(lambda: ada.queue()[0]["position"] is None, "a hand-made job to be let in", 60)
    write_rows(lab.folder / "all.jsonl")
    rows = (lab.folder / "all.jsonl").read_text().splitlines(keepends=True)
    run = {**SETTINGS, "model": "./tiny", "data": "/shared/data/train.jsonl", "workers": 1}
    run |= {"checkpoint_steps": 3, "memory_per_worker": "5Gi", "cpu_per_worker": "300m"}
    ids = {}
    for member, own in (ada, rows[::2]), (ben, rows[1::2]):
        shutil.copytree(lab.folder / "tiny", member.folder / "tiny", dirs_exist_ok=True)
        (member.folder / "train.jsonl").write_text("".join(own))
        member.zerolab("put", "train.jsonl", "--force")
        ids[member] = member.report("submit", member.write("story.yaml", run), "--detach")
        ids[member] = ids[member]["submission"]
    ada.zerolab("put", ada.write("other.jsonl", rows[0]), "data/train.jsonl", "--force")
    ben.zerolab("rm", "data/train.jsonl")
    spared = [ada.zerolab("rm", name, "--yes", status=1).stderr for name in ("uploads", "story")]
    assert [entry["position"] for entry in ben.queue()] == [None, 1, 2]
    ada.kube.call("DELETE", f"{ada.jobs}/in-the-way", propagationPolicy="Background")
    return {member: member.report("train", ids[member], "--attach") for member in ids}, spared


def test_each_run_learns_the_rows_that_it_was_submitted_with(lab, story):
    learned = []
    for member, result in story[0].items():
        member.zerolab("get", result["metrics_path"], "--force")
        expected, _ = train_plainly(lab.folder / "tiny", member.folder / "train.jsonl")
        assert losses_in(member.folder / "metrics.jsonl") == pytest.approx(expected, abs=1e-4)
        learned.append(expected)
    assert learned[0] != pytest.approx(learned[1], abs=1e-3)


def test_rm_spares_what_a_waiting_job_needs(story):
    assert all("needs /shared/" in said and "stop it first" in said for said in story[1])


def test_no_command_of_bens_finds_a_run_of_adas(lab, ada, ben, story):
    hers = story[0][ada]
    which = hers["submission"]
    # The queue names everyone's jobs, and may still have hers.
    assert which not in json.dumps(ben.report("status") | {"queue": None})
    for command in "logs", "stop", "report", "dashboard", "serve", "export", "eval", "rm":
        assert which in ben.zerolab(command, which, status=None).stderr
    assert which not in ben.zerolab("checkpoints", "--prune", "--yes", "--json").stdout
    for path in hers["model_path"], "/shared/members/ada", "../ada":
        assert ben.zerolab("get", path, "stolen", status=None).returncode
    assert not (ben.folder / "stolen").exists()
    assert len(ada.report("checkpoints", which)["checkpoints"]) == 1

    [seen] = lab.report("status", "local", which)["submissions"]
    assert (seen["user"], seen["status"]) == ("ada", "succeeded")
    assert "step 3/3" in lab.zerolab("logs", "local", which).stdout
    owners = {e["name"]: e["owner"] for e in lab.report("ls", "local", "members")["entries"]}
    assert owners == {"ada": "ada", "ben": "ben"}


def test_what_is_shared_can_be_read_by_all_and_changed_by_its_owner(ada, ben, story):
    [path] = ada.report("share", story[0][ada]["model_path"], "tuned")["files"]
    [entry] = (e for e in ben.report("ls", "common/ada")["entries"] if e["name"] == "tuned")
    assert (entry["owner"], entry["size"] > 10**4) == ("ada", True)
    ben.zerolab("get", path, "--force")
    assert (ben.folder / "tuned/model.safetensors").stat().st_size
    forged = ben.write("config.json", "{}")
    for target in f"{path}/config.json", "/shared/models/forged/config.json":
        assert "only its owner" in ben.zerolab("put", forged, target, "--force", status=1).stderr
    assert "belongs to ada" in ben.zerolab("rm", path, "--yes", status=1).stderr
    assert "--yes" in ada.zerolab("rm", path, status=2).stderr
    assert ada.report("rm", path, "--yes")["freed_bytes"] == entry["size"]


@pytest.fixture(scope="module")
def adas_pod(lab, ada):
    """A shell that serves her /shared over HTTP."""
    lab.secrets["ada's token"] = TOKEN
    ada.run("sh", "-c", f"zerolab secret hf_token <{ada.write('token', TOKEN)}")
    command = 'echo "$HF_TOKEN" >~/token; exec python -m http.server 9000'
    with ada.start("zerolab", "shell", "-c", command) as process:
        try:
            wait_until(lambda: "token" in ada.zerolab("ls", "home").stdout, "her shell")
            [pod] = ada.kube.items(path_of("pods", ada.namespace), "zerolab.io/run=shell")
            yield pod
        finally:
            ada.zerolab("stop", "shell")
            kill(process)


def test_the_api_server_shows_ben_nothing_of_adas(ada, ben, adas_pod):
    name = adas_pod["metadata"]["name"]
    for namespace in ada.namespace, "ai-training":
        for kind in "pods", "secrets", "configmaps", "events", "batch/v1/jobs", "ray.io/v1/rayjobs":
            assert "cannot list" in refusal(ben, "GET", path_of(kind, namespace))
        for kind, job in ("ray.io/v1/rayjobs", hand_made), ("batch/v1/jobs", plain_hand_made):
            assert "cannot create" in refusal(ben, "POST", path_of(kind, namespace), job("a"))
    assert "cannot get" in refusal(ben, "GET", path_of("secrets", "ai-training", "hf-token"))
    pod = path_of("pods", ada.namespace, name)
    for path in f"{pod}/log", f"{pod}:9000/proxy/":
        assert "cannot get" in refusal(ben, "GET", path)
    job = path_of("batch/v1/jobs", ada.namespace, adas_pod["metadata"]["labels"]["job-name"])
    assert "cannot delete" in refusal(ben, "DELETE", job)
    with pytest.raises(UnreachableError, match="403"):
        ben.kube.forward(ada.namespace, name, 9000)
    with (
        pytest.raises(UnreachableError, match="403"),
        ben.kube.execute(ada.namespace, name, ["id"]),
    ):
        pass
    assert ("shell", "ada") in [(entry["run"], entry["user"]) for entry in ben.queue()]


PROBE = """
    import json, os, socket, sys
    from pathlib import Path

    def works(act):
        try:
            act()
        except OSError:
            return False
        return True

    places = "data", "home", "common/ben", "common/ada", "common", "models"
    print(json.dumps({
        "writes": [p for p in places if works(Path("/shared", p, "probe").touch)],
        "tokens": [str(p) for p in Path("/shared").rglob("token") if p.is_file()],
        "hub": os.environ.get("HF_TOKEN"),
        "connects": works(lambda: socket.create_connection((sys.argv[1], 9000), 3)),
        "forges": works(lambda: socket.socket(socket.AF_INET, socket.SOCK_RAW, 6)),
    }))
"""


def test_a_job_of_bens_reaches_neither_adas_files_nor_her_pod(lab, ada, ben, adas_pod):
    address = adas_pod["status"]["podIP"]
    fetch = (
        f"import urllib.request as r; print(r.urlopen('http://{address}:9000/home/token').read())"
    )
    own = "exec", f"--namespace={ada.namespace}", "deploy/zerolab-files", "--", "python", "-c"
    assert TOKEN in lab.kubectl(*own, fetch, secret=True).stdout

    ben.zerolab("put", ben.write("probe.py", PROBE), "--force")
    found = json.loads(ben.zerolab("shell", "-c", f"python data/probe.py {address}").stdout)
    assert found == {
        "writes": ["data", "home", "common/ben"],
        "tokens": [],
        "hub": None,
        "connects": False,
        "forges": False,
    }


@pytest.mark.long
def test_ben_does_not_reach_a_pod_of_adas_that_kube_router_has_not_heard_of(lab, ada, ben):
    def place_kube_router(selector):
        change = json.dumps({"spec": {"template": {"spec": {"nodeSelector": selector}}}})
        lab.kubectl("patch", "--namespace=kube-flannel", "daemonset/kube-router", "-p", change)
        lab.kubectl("rollout", "status", "--namespace=kube-flannel", "daemonset/kube-router")

    def address():
        pods = ada.kube.items(path_of("pods", ada.namespace), "job-name=unheard")
        return pods and pods[0]["status"].get("podIP")

    def is_reached_from(kube):
        with open_files(kube) as files:
            return files.ask("connects", address=address(), port=9000)["connected"]

    job = plain_hand_made("unheard")
    job["spec"]["template"]["spec"]["containers"][0]["command"] = [
        "python",
        "-m",
        "http.server",
        "9000",
    ]
    try:
        place_kube_router({"nowhere": "true"})
        wait_until(
            lambda: "kube-router" not in lab.kubectl("get", "pods", "-A").stdout, "it to be gone"
        )
        ada.kube.call("POST", ada.plain_jobs, job)
        wait_until(address, "her pod")
        # Which shows that the pod listens, and has no rules of its own.
        wait_until(lambda: is_reached_from(lab.kube), "the administrator to reach it", 60)
        assert not is_reached_from(ben.kube)
    finally:
        place_kube_router(None)
        ada.kube.find(f"{ada.plain_jobs}/unheard", "DELETE", propagationPolicy="Background")


def test_a_link_does_not_lead_the_administrator_out_of_a_members_folder(lab, ben):
    link = "ln", "-sfn", "/shared/members/ada/data", "/shared/data/hers"
    lab.kubectl("exec", f"--namespace={ben.namespace}", "deploy/zerolab-files", "--", *link)
    said = lab.zerolab("rm", "local", "members/ben/data/hers/train.jsonl", status=1).stderr
    assert "leads out of the folder of ben" in said
    ben.zerolab("rm", "data/hers")


def test_a_full_share_refuses_its_owner_and_nobody_else(lab, ada, ben, story):
    assert "Your share of /shared is" in ben.zerolab("status").stdout
    free_bytes = ben.report("status")["storage"]["free_bytes"]
    with (ben.folder / "large").open("wb") as stream:
        stream.truncate(free_bytes + 1)
    assert "users.ben.storage" in ben.zerolab("put", "large", status=1).stderr
    fill = "truncate", "--size", str(free_bytes - 10**5), "/shared/data/filler"
    lab.kubectl("exec", f"--namespace={ben.namespace}", "deploy/zerolab-files", "--", *fill)
    ben.zerolab("put", "train.jsonl")
    before = ben.report("status")["submissions"]
    assert "is left of your limit" in ben.zerolab("submit", "story.yaml", status=1).stderr
    assert ben.report("status")["submissions"] == before
    ada.zerolab("submit", "story.yaml", "--dry-run")
    ben.zerolab("rm", "data/filler", "story", "--yes")
    ben.zerolab("submit", "story.yaml", "--dry-run")
    assert story[0][ben]["submission"] not in ben.zerolab("status").stdout


def checks_of(lab, status):
    return {c["name"]: c for c in lab.report("verify", "local", status=status)["checks"]}


def test_verify_says_what_is_enforced_and_each_of_its_fixes_works(lab, ada):
    lab.kubectl(
        "patch", "clusterqueue/zerolab-default", "--type=merge", "-p", "spec: {stopPolicy: Hold}"
    )
    lab.kubectl("taint", "node", "worker-1", "mine=yes:NoSchedule")
    lab.kubectl("create", "quota", "second", "--hard=pods=0", f"--namespace={ada.namespace}")
    failed = checks_of(lab, 1)
    for name in "queue", "nodes", "quota":
        fix = failed[name]["fix"]
        lab.on("cp-1", "env", "KUBECONFIG=/etc/kubernetes/admin.conf", "sh", "-c", fix)
    checks = checks_of(lab, 0)
    assert checks["isolation"]["status"] == "ok"
    assert checks["limits"]["message"] == "checked at put and at submission only: ben (1Gi)"

    everyone = {"podSelector": {}, "ingress": [{}]}
    policies = path_of("networking.k8s.io/v1/networkpolicies", ada.namespace)
    lab.kube.call("POST", policies, {"metadata": {"name": "open"}, "spec": everyone})
    try:
        assert "not enforced" in checks_of(lab, 1)["isolation"]["message"]
    finally:
        lab.kube.call("DELETE", f"{policies}/open")

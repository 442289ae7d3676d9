"""A lab that the release deployed and trained on moves to this code. One lab, in order."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import yaml
from drift_checks import drift
from installs import install_without_torch, portable_python, release_source
from lab_project import UP, Project, wait_until
from labs import edited, write_rows, write_tiny_model
from members import Member, hand_made
from reference import SETTINGS, losses_in
from submitted import Submitted, unbroken

from zerolab import versions

pytestmark = pytest.mark.timeout(3000)

SHARED = "/srv/zerolab/shared"
OLD_JOBS = "/apis/ray.io/v1/namespaces/ai-training/rayjobs"
MIDDLE = versions.KUBERNETES_MINORS["1.35"].newest


class Lab(Project):
    patience_s = 1800

    def edit(self, changes):
        stack = yaml.safe_load(self.stack_file().read_text())
        edited(stack["config"]["zerolab:lab"], changes)
        self.stack_file().write_text(yaml.safe_dump(stack))

    def identities(self):
        nodes = self.objects("nodes")
        return [(n["metadata"]["uid"], n["status"]["nodeInfo"]["machineID"]) for n in nodes]

    def versions(self):
        server = json.loads(self.kubectl("get", "--raw", "/version").stdout)["gitVersion"]
        kubelets = (node["status"]["nodeInfo"]["kubeletVersion"] for node in self.objects("nodes"))
        return {version.removeprefix("v") for version in (server, *kubelets)}

    def first_run(self):
        """Every file that the release's run has left, with its checksum."""
        folder = self.trained["model_path"].replace("/shared", SHARED).removesuffix("/model")
        return self.on("cp-1", "sh", "-c", f"find {folder} -type f | sort | xargs sha256sum").stdout

    def refusal(self, version):
        before = self.stack_file().read_text()
        self.edit({"kubernetes": version})
        # The stack asks the sandbox whether it has that version, before it comes to the cluster.
        hosts = self.folder / ".zerolab/sandbox/local/hosts.json"
        offered = hosts.read_text()
        wanted = versions.KUBERNETES_MINORS[version].newest
        hosts.write_text(json.dumps({**json.loads(offered), "kubernetes": wanted}))
        result = self.pulumi("preview", status=None)
        self.stack_file().write_text(before)
        hosts.write_text(offered)
        assert result.returncode
        return result.stdout


def work_as_members(lab, tiny):
    """Ada has a finished run. Ben's waits, and goes on waiting until the upgrade moves it."""
    ada, ben = Member(lab, "ada"), Member(lab, "ben")
    for member, name in (ada, "hers"), (ben, "his"):
        shutil.copytree(lab.folder / "tiny", member.folder / "tiny")
        [data] = member.report("put", lab.folder / "rows.jsonl", f"data/{name}.jsonl")["files"]
        member.run_keys = {**tiny, "data": data, "workers": 1}
        member.write(f"{name}.yaml", member.run_keys)
    ada.result = ada.report("submit", "hers.yaml")
    wait_until(lambda: not ada.queue(), "her run's pods to go")
    ada.kube.call(
        "POST", OLD_JOBS, hand_made("in-the-way", memory="7Gi", activeDeadlineSeconds=9000)
    )
    wait_until(lambda: ada.queue()[0]["position"] is None, "a hand-made job to be let in", 60)
    ben.result = ben.report("submit", "his.yaml", "--detach")
    return ada, ben


@pytest.fixture(scope="module")
def lab():
    work = Path(tempfile.mkdtemp(prefix="zerolab-test-"))
    lab = Lab(work / "lab", install_without_torch(work, portable_python(), release_source()))
    lab.zerolab("init", ".")
    write_tiny_model(lab.folder / "tiny")
    write_rows(lab.folder / "rows.jsonl")
    tiny = {"model": "./tiny", "data": "rows.jsonl", "micro_batch": 2, "steps": 4, **SETTINGS}
    del tiny["long_rows"]  # the release has no such key, and always cuts
    del tiny["decay"], tiny["warmup_steps"]  # a resumed run must keep the release's defaults
    endless = {**tiny, "steps": 10**6, "checkpoint_steps": 10**6, "max_restarts": 0}
    lab.edit({"runs": {"tiny": tiny, "endless": endless}, "users": ["ada", "ben"]})
    try:
        lab.zerolab("sandbox", "up")
        lab.pulumi("stack", "init")
        lab.pulumi(*UP)
        lab.trained = lab.report("train", "local", "tiny")
        lab.members = work_as_members(lab, tiny)
        lab.before = lab.identities(), lab.first_run()
        install_without_torch(work, portable_python())
        yield lab
    finally:
        lab.zerolab("sandbox", "down", "--delete")
        shutil.rmtree(work)


def test_the_releases_state_can_be_checked_before_any_deploy(lab):
    report = drift(lab, "clean")
    assert report["kubernetes"] == "1.34.3"


def test_the_upgrade_replaces_no_machine_and_leaves_no_drift(lab):
    lab.zerolab("tools", "install")
    assert "toolchain: pip" in (lab.folder / "Pulumi.yaml").read_text()
    lab.zerolab("sandbox", "up")
    gone = {name for name, op in lab.changes().items() if op not in ("create", "update")}
    assert all(name.startswith(("training-code-", "zerolab-members")) for name in gone), gone
    assert [entry["position"] for entry in lab.report("status", "local")["queue"]] == [None, 1]
    said = lab.pulumi(*UP).stdout
    assert "Kubernetes 1.34.3, whose support ended on 2026-10-27" in said
    assert lab.report("status", "local")["maintenance"] == {}, said
    assert (lab.identities(), lab.first_run()) == lab.before
    assert lab.versions() == {"1.34.3"}
    assert drift(lab, "clean")["steps"] == []


def test_the_waiting_job_runs_as_its_owner_with_the_old_kubeconfig(lab):
    ada, ben = lab.members
    which = ben.result["submission"]
    [job] = lab.objects("rayjobs", "-A", "-l", f"zerolab.io/submission={which}")
    assert job["metadata"]["namespace"] == ben.namespace
    lab.kubectl("delete", "rayjob", "in-the-way")
    result = ben.report("train", which, "--attach")
    assert (result["status"], result["metrics_path"]) == ("succeeded", ben.result["metrics_path"])
    for member in ada, ben:
        member.zerolab("get", member.result["metrics_path"])
    losses = losses_in(ben.folder / "metrics.jsonl")
    assert losses == pytest.approx(losses_in(ada.folder / "metrics.jsonl"), abs=1e-5)


def test_runs_are_their_submitters_and_other_files_are_common_and_read_only(lab):
    ada, ben = lab.members
    for member, run in (ada, "hers"), (ben, "his"):
        assert [each["run"] for each in member.report("status")["submissions"]] == [run]
        for path in "/shared/data/hers.jsonl", "/shared/data/his.jsonl":
            member.zerolab("get", path, "copy", "--force")
            assert (member.folder / "copy").read_text() == (lab.folder / "rows.jsonl").read_text()
    model = ada.result["model_path"]
    assert ada.report("ls", model)["entries"] == lab.report("ls", "local", model)["entries"]
    ben.zerolab("ls", model, status=2)
    writing = "exec", f"--namespace={ben.namespace}", "deploy/zerolab-files", "--", "tee", "-a"
    assert "Read-only" in lab.kubectl(*writing, "/shared/data/hers.jsonl", status=1).stderr

    ada.write("hers.yaml", ada.run_keys | {"steps": 6})
    resumed = ada.report("submit", "hers.yaml", "--resume")
    assert "starts at step 5" in ada.zerolab("logs", resumed["submission"]).stdout


def test_the_mends_have_reached_its_nodes(lab):
    for machine in "cp-1", "worker-1":
        lab.on(machine, "grep", "-x", "singleProcessOOMKill: true", "/var/lib/kubelet/config.yaml")
        lab.on(machine, "nft", "list", "table", "inet", "zerolab")
    assert ",subtree_check," in lab.on("cp-1", "cat", "/etc/exports.d/zerolab.exports").stdout
    [volume] = lab.objects("pv", "--field-selector=metadata.name=zerolab-shared")
    assert "lookupcache=positive" in volume["spec"]["mountOptions"]


def test_the_old_run_is_listed_and_its_checkpoint_resumes(lab):
    [old] = lab.report("status", "local", "tiny")["submissions"]
    assert (old["submission"], old["status"]) == (lab.trained["submission"], "succeeded")
    lab.edit({"runs.tiny.steps": 8})
    lab.pulumi(*UP)
    run = Submitted(lab, "tiny", "--resume")
    assert lab.report("train", "local", run.id, "--attach")["status"] == "succeeded"
    assert run.starts() == [5]
    losses = losses_in(run.folder / "metrics.jsonl")
    expected = unbroken(lab, 8, "tiny", warmup_steps=0, decay="constant")  # the release's defaults
    assert losses == pytest.approx(expected, abs=1e-4)


def test_skipping_a_minor_version_is_refused_with_the_steps(lab):
    said = lab.refusal("1.36")
    assert "cannot skip to 1.36" in said and "set kubernetes: 1.35 and run" in said


def test_an_upgrade_that_loses_power_halfway_completes(lab):
    lab.edit({"kubernetes": 1.35})
    lab.zerolab("sandbox", "up")
    assert f"will be upgraded from 1.34.3 to {MIDDLE}" in lab.pulumi("preview").stdout
    manifests = lab.folder / ".zerolab/sandbox/local/machines/cp-1/upper/etc/kubernetes/manifests"

    def has_new(name):
        return any(MIDDLE in file.read_text() for file in manifests.glob(f"kube-{name}.yaml"))

    lab.kill_up_when(lambda: has_new("apiserver"))
    lab.zerolab("sandbox", "down")
    assert not has_new("scheduler")
    lab.zerolab("sandbox", "up")
    lab.pulumi(*UP)
    assert lab.versions() == {MIDDLE}
    snapshot = f"/var/lib/zerolab/etcd-snapshots/before-{MIDDLE}.db"
    lab.on("cp-1", "grep", "--quiet", "ai-training-quota", snapshot)
    assert "cannot go back to 1.34" in lab.refusal("1.34")


def test_a_run_lives_through_the_upgrade_to_the_newest(lab):
    lab.edit({"kubernetes": versions.KUBERNETES})
    lab.zerolab("sandbox", "up")
    wait_until(lambda: not lab.zerolab("ls", "local", status=None).returncode, "the file pod")
    assert lab.report("verify", "local", "--wait", "300")["ok"]
    run = Submitted(lab, "endless")
    run.wait_for_start(1)
    assert "will go on from step" in lab.pulumi(*UP).stdout
    assert lab.versions() == {versions.KUBERNETES}
    run.wait_for_start(2)
    lab.zerolab("stop", "local", run.id)
    assert run.starts()[-1] > 7


def test_without_the_key_it_stays_there_and_trains(lab):
    lab.edit({"kubernetes": None})
    lab.zerolab("sandbox", "up")
    assert [name for name in lab.changes() if name.startswith("cluster")] == []
    lab.pulumi(*UP)
    assert lab.report("verify", "local", "--wait", "300")["ok"]
    assert lab.report("train", "local", "tiny")["status"] == "succeeded"
    assert drift(lab, "clean")["kubernetes"] == versions.KUBERNETES
    assert (lab.identities(), lab.first_run()) == lab.before

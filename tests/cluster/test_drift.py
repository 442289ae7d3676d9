import json
import shutil

import pytest
from drift_checks import drift, listed, repair, settled
from frozen import frozen
from lab_project import UP, kill, pulumi_command, wait_until
from members import plain_hand_made
from reference import SETTINGS

from zerolab.kube import path_of

QUOTA = "ResourceQuota/ai-training-quota"
SHARED = "/srv/zerolab/shared"


def files_of(lab):
    """All that a check might touch: the state, the stack files and the selected stack."""
    found = [*lab.state.glob(".pulumi/**/*"), *lab.state.glob("home/workspaces/*")]
    return {f: f.read_bytes() for f in [*found, *lab.folder.glob("stacks/*")] if f.is_file()}


def assert_clean(lab):
    report = drift(lab, "clean")
    assert (report["undeployed"], report["steps"], report["repair"]) == ([], [], [])
    return report


@pytest.mark.long
def test_an_untouched_lab_is_clean_ten_times_running_and_nothing_is_written(lab, ada, ben):
    lab.add_stack("selected", {"sandbox": {}})  # which selects it
    before = files_of(lab)
    assert any(file.name == "local.json" for file in before)
    for _ in range(2):
        assert assert_clean(lab)["warnings"] == []

    shutil.copytree(lab.folder / "tiny", ada.folder / "tiny", dirs_exist_ok=True)
    [data] = ada.report("put", lab.folder / "rows.jsonl", "--force")["files"]
    run = {"model": "./tiny", "data": data, **SETTINGS, "workers": 1, "steps": 10**6}
    ada.zerolab("submit", ada.write("endless.yaml", run), "--detach")
    ben.run("sh", "-c", "echo a-key | zerolab secret wandb_api_key")
    ben.kube.call("POST", ben.plain_jobs, plain_hand_made("sleeper"))
    assert_clean(lab)
    # Asking `zerolab status` every second would take a core from the pods as they start.
    runs = lab.folder / ".zerolab/sandbox/local/exports/10.200.0.10/zerolab/shared/members/ada/runs"
    wait_until(
        lambda: any(f.stat().st_size for f in runs.glob("endless/*/metrics.jsonl")), "a step"
    )
    for _ in range(9):
        assert_clean(lab)
    ada.zerolab("stop", "endless")
    ben.kube.call("DELETE", f"{ben.plain_jobs}/sleeper", propagationPolicy="Background")
    for _ in range(2):
        assert_clean(lab)

    boot = ("systemctl", "show", "--property=UserspaceTimestampMonotonic")
    first = lab.on("worker-1", *boot).stdout
    lab.on("worker-1", "systemctl", "reboot", status=None)
    wait_until(lambda: lab.on("worker-1", *boot, status=None).stdout not in ("", first), "a boot")
    for _ in range(3):
        assert_clean(lab)
    assert files_of(lab) == before
    assert lab.report("verify", "local", "--wait", "300")["ok"]


def plant_in_kubernetes(lab):
    def patch(name, content, *options):
        lab.kubectl("patch", name, "-p", json.dumps(content), *options)

    system = "--namespace=zerolab-system"
    hard = {"requests.nvidia.com/gpu": "9", "services": "5", "limits.memory": None}
    [quota] = lab.objects("quota")
    patch("quota/ai-training-quota", {"spec": {"hard": hard}})
    lab.kubectl("delete", "configmap/deepspeed-config")
    text = json.loads(lab.kubectl("get", "configmap/run-sharded", "-o=json").stdout)["data"]
    edited = text["ds_config.json"].replace('"stage": 3', '"stage": 1')
    patch("configmap/run-sharded", {"data": {"ds_config.json": edited, "notes": "mine"}})
    lab.kubectl("set", "env", "deploy/kuberay-operator", "A=b", "MY_TOKEN=hunter2222", system)
    lab.kubectl("scale", "deploy/zerolab-files", "--replicas=0")
    level = "pod-security.kubernetes.io/enforce"
    lab.kubectl("label", "namespace/ai-training", f"{level}=privileged", "--overwrite")
    rule = {"apiGroups": [""], "resources": ["events"], "verbs": ["get"]}
    append = [{"op": "add", "path": "/rules/-", "value": rule}]
    patch("clusterrole/zerolab-flannel", append, "--type=json")
    patch("secret/hf-token", {"stringData": {"token": "hf_somebody_elses"}})
    patch("crd/raycronjobs.ray.io", {"spec": {"names": {"categories": ["mine"]}}}, "--type=merge")
    lab.kubectl("rollout", "restart", "daemonset/zerolab-node", system)  # which is no change
    env = "spec.template.spec.containers[operator].env"
    return {
        (QUOTA, 'spec.hard["requests.nvidia.com/gpu"]', "0", "9"),
        (QUOTA, "spec.hard.services", None, "5"),
        (QUOTA, 'spec.hard["limits.memory"]', quota["spec"]["hard"]["limits.memory"], None),
        ("ConfigMap/deepspeed-config", "exists", "true", "false"),
        ("ConfigMap/run-sharded", 'data["ds_config.json"].zero_optimization.stage', "3", "1"),
        ("ConfigMap/run-sharded", "data.notes", None, "mine"),
        ("Deployment/kuberay-operator", f"{env}[A]", None, '{"name": "A", "value": "b"}'),
        ("Deployment/kuberay-operator", f"{env}[MY_TOKEN]", None, "(hidden)"),
        ("Deployment/zerolab-files", "spec.replicas", "1", "0"),
        ("Namespace/ai-training", f'metadata.labels["{level}"]', "baseline", "privileged"),
        ("ClusterRole/zerolab-flannel", "rules[3]", None, json.dumps(rule)),
        ("Secret/hf-token", "data.token", "(hidden)", "another value (hidden)"),
        ("CustomResourceDefinition/raycronjobs.ray.io", "generation", "1", "2"),
    }


def plant_in_guests(lab):
    config, modules = "/etc/containerd/config.toml", "/etc/modules-load.d/zerolab.conf"
    lab.on("worker-1", "sed", "-i", "s/SystemdCgroup = true/SystemdCgroup = false/", config)
    lab.on("worker-1", "rm", modules)
    lab.on("worker-1", "apt-mark", "unhold", "containerd")
    lab.on("worker-1", "systemctl", "disable", "--now", "kubelet")
    lab.on("cp-1", "systemctl", "stop", "nfs-server")
    lab.on("cp-1", "chown", "0", SHARED)
    version = lab.on("cp-1", "containerd", "--version").stdout.split()[2]
    newer = '[ "$1" = --version ] && echo containerd c 9.9.9 || exec /usr/bin/containerd "$@"'
    install = 'printf "#!/bin/sh\\n%s\\n" "$0" >"$1" && chmod +x "$1"'
    lab.on("cp-1", "sh", "-c", install, newer, "/usr/local/bin/containerd")
    lab.kubectl("cordon", "worker-1")
    cgroup = "  options = {{ SystemdCgroup = {} }}".format
    return {
        ("machine/worker-1", f"{config}, line 12", cgroup("true"), cgroup("false")),
        ("machine/worker-1", modules, "br_netfilter", None),
        ("machine/worker-1", "package containerd", "held", "not held"),
        ("machine/worker-1", "service kubelet", "active", "inactive"),
        ("machine/worker-1", "service kubelet at boot", "enabled", "disabled"),
        ("machine/worker-1", "Node schedulable", "true", "false"),
        ("machine/cp-1", "service nfs-server", "active", "inactive"),
        ("machine/cp-1", f"owner of {SHARED}", "1000:100", "0:100"),
        ("machine/cp-1", "containerd version", version, "9.9.9"),
    }


def plant_additions(lab):
    ada, system = "--namespace=zerolab-member-ada", "--namespace=zerolab-system"
    account = "--serviceaccount=zerolab-system:member-ada"
    lab.kubectl("create", "rolebinding", "boss", "--clusterrole=admin", account)
    lab.kubectl("create", "clusterrolebinding", "guest", "--clusterrole=view", "--user=guest")
    lab.kubectl("set", "subject", "clusterrolebinding", "cluster-admin", account)
    lab.kubectl("create", "quota", "second", "--hard=pods=50")
    lab.kubectl("create", "service", "nodeport", "open", "--tcp=80", ada)
    lab.kubectl("create", "deployment", "miner", "--image=none", "--replicas=0", ada)
    lab.kubectl("taint", "node", "worker-1", "mine=yes:NoSchedule")
    lab.kubectl(
        "patch", "clusterqueue/zerolab-default", "--type=merge", "-p", "spec: {stopPolicy: Hold}"
    )
    lab.kubectl("label", "networkpolicy/own-pods-only", "a=b", ada)
    lab.kubectl("create", "configmap", "notes", system)  # which lets nobody in
    [volume] = lab.objects("pv", "--field-selector=metadata.name=zerolab-shared")
    copy = {key: volume["spec"][key] for key in ("nfs", "capacity", "accessModes")}
    lab.kube.call("POST", path_of("persistentvolumes"), {"metadata": {"name": "all"}, "spec": copy})
    named = {"name": "lasting", "annotations": {"kubernetes.io/service-account.name": "member-ben"}}
    token = {"metadata": named, "type": "kubernetes.io/service-account-token"}
    lab.kube.call("POST", path_of("secrets", "zerolab-system"), token)

    lab.on("worker-1", "ssh-keygen", "-qN", "", "-C", "$(a) stranger", "-f", "/tmp/key")
    key = lab.on("worker-1", "ssh-keygen", "-lf", "/tmp/key").stdout.strip()
    planting = """
        mkdir -p /root/.ssh && cat /tmp/key.pub >>/root/.ssh/authorized_keys
        useradd --groups sudo eve
        echo 'eve ALL=(ALL) NOPASSWD:ALL' >/etc/sudoers.d/eve
        echo '/home *(rw)' >/etc/exports.d/home.exports
        echo 'PermitRootLogin yes' >/etc/ssh/sshd_config.d/01-root.conf
    """
    lab.on("worker-1", "sh", "-ec", f"mkdir -p /etc/exports.d; {planting}")
    added = {
        "RoleBinding/boss": "gives member-ada the role admin",
        "ClusterRoleBinding/guest": "gives guest the role view",
        "ResourceQuota/second": "limits jobs",
        "Service/zerolab-member-ada/open": "is reachable from outside the cluster, as a NodePort",
        "Deployment/zerolab-member-ada/miner": "runs pods outside the queue",
        "PersistentVolume/all": "opens /shared to whoever claims it",
        "Secret/lasting": "lets its reader act as member-ben for ever",
    }
    on_worker = {
        "Node taint": "mine:NoSchedule",
        "SSH key of root": key,
        "account": "eve",
        "group sudo": "eve",
        "/etc/sudoers.d/eve": "eve ALL=(ALL) NOPASSWD:ALL",
        "/etc/exports.d/home.exports": "/home *(rw)",
        "sshd permitrootlogin": "yes",
    }
    bound = "gives member-ada the role cluster-admin"
    return {
        *((resource, "added", None, effect) for resource, effect in added.items()),
        *(("machine/worker-1", field, None, value) for field, value in on_worker.items()),
        ("ClusterRoleBinding/cluster-admin", "subjects", None, bound),
        ("ClusterQueue/zerolab-default", "spec.stopPolicy", "None", "Hold"),
        ("NetworkPolicy/zerolab-member-ada/own-pods-only", "metadata.labels.a", None, "b"),
    }


def test_planted_changes_are_reported_also_after_a_refresh_and_the_repair_undoes_them(lab):
    planted = plant_in_kubernetes(lab) | plant_in_guests(lab) | plant_additions(lab)
    before = files_of(lab)
    report = drift(lab, "drifted")
    assert listed(report) == planted
    assert {"resource": "ConfigMap/deepspeed-config", "action": "create"} in report["steps"]
    text = lab.zerolab("drift", "local", status=1).stdout
    assert all(step["command"] in text for step in report["repair"])
    assert "hunter2222" not in text + str(report) and "somebody" not in text + str(report)
    assert files_of(lab) == before

    lab.pulumi("refresh", "--yes", "--skip-preview")
    report = drift(lab, "drifted")
    assert (listed(report), report["undeployed"]) == (planted, [])
    assert repair(lab, report)["steps"] == []


def test_edits_to_the_file_are_not_drift(lab):
    with lab.edited("stage: 3", "stage: 2"):
        report = drift(lab, "clean")
        edit = ("stacks/Pulumi.local.yaml", "runs.sharded.zero.stage", "3", "2")
        assert listed(report, "undeployed") == {edit}
        assert report["steps"] == [{"resource": "ConfigMap/run-sharded", "action": "update"}]
        lab.pulumi(*UP, "--target", "**::ai-training-quota")
        assert "--target" in str(drift(lab, "unknown")["unknown"])
    lab.pulumi(*UP)
    with lab.edited("global_batch: 8", "global_batch: 7"):
        [warning] = drift(lab, "clean")["warnings"]
        assert "7 does not divide" in warning["actual"]


def test_a_difference_that_is_meant_can_be_ignored(lab):
    lab.kubectl("label", "namespace/ai-training", "team=vision")
    ignore = "    drift: {ignore: ['Namespace/* metadata.labels.team']}\n    sandbox:"
    with lab.edited("    sandbox:", ignore):
        report = drift(lab, "clean")
    lab.kubectl("label", "namespace/ai-training", "team-")
    assert listed(report, "ignored") == {
        ("Namespace/ai-training", "metadata.labels.team", None, "vision")
    }


@pytest.mark.long
def test_what_is_down_is_unknown_and_the_rest_is_still_reported(lab):
    lab.kubectl("label", "quota/ai-training-quota", "a=b")
    lab.on("cp-1", "chown", "0", SHARED)
    in_cluster = (QUOTA, "metadata.labels.a", None, "b")
    in_guest = ("machine/cp-1", f"owner of {SHARED}", "1000:100", "0:100")
    with frozen(lab.folder / ".zerolab/sandbox/local", "worker-1", "sshd"):
        report = drift(lab, "unknown")
    assert [entry["resource"] for entry in report["unknown"]] == ["machine/worker-1"]
    assert listed(report) == {in_cluster, in_guest}
    with frozen(lab.folder / ".zerolab/sandbox/local", "cp-1", "kube-apiserver"):
        report = drift(lab, "unknown")
    assert "kubernetes" in [entry["resource"] for entry in report["unknown"]]
    assert listed(report) == {in_guest}
    repair(lab, settled(lab))
    lab.zerolab("verify", "local", "--wait", "300")


def test_one_stack_that_cannot_be_checked_does_not_stop_the_others(lab):
    lab.add_stack("other", {"sandbox": {}})
    stacks = lab.report("drift", "--all", status=3)["stacks"]
    assert stacks["local"]["status"] == "clean"
    assert stacks["other"]["unknown"][0]["message"] == "other is not deployed"
    for variables in ("-u", "PULUMI_CONFIG_PASSPHRASE"), ("PULUMI_CONFIG_PASSPHRASE=wrong",):
        said = lab.run("env", *variables, "zerolab", "drift", "local", status=3).stdout
        assert "local: unknown" in said and "passphrase" in said


@pytest.mark.long
def test_a_deploy_that_is_under_way_or_has_failed_is_unknown(lab):
    # A step waits at the machine's lock.
    lab.on("cp-1", "systemd-run", "--unit=hold", "flock", "/run/zerolab.lock", "sleep", "600")
    lab.on("cp-1", "chown", "0", SHARED)
    with (
        lab.edited("stage: 3", "stage: 2"),
        lab.start(*pulumi_command("local", *UP, "--refresh")) as up,
    ):
        try:
            waiting = ("sh", "-c", "grep -lx flock /proc/[0-9]*/comm | wc -l")
            wait_until(lambda: int(lab.on("cp-1", *waiting).stdout) > 1, "the deploy")
            report = drift(lab, "unknown")
        finally:
            kill(up)
    assert ("in progress" in str(report["unknown"]), report["changes"]) == (True, [])
    lab.on("cp-1", "systemctl", "stop", "hold")
    lab.pulumi("cancel", "--yes")
    drift(lab, "unknown")
    lab.pulumi(*UP)
    assert_clean(lab)

"""These end the shared lab, and then use its machines for the other kinds of lab."""

import base64
import gzip
import json
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
import yaml
from drift_checks import drift, listed, repair
from drift_timer import scheduled
from gpu_kit import gpu_kit
from gpu_pods import assert_pods_see_only_their_gpus
from lab_project import UP, wait_until
from members import hand_made

from zerolab import versions

DESTROY = ("destroy", "--yes", "--skip-preview")
SHARED = "/srv/zerolab/shared"
INSIDE = ("sandbox", "exec", "--", "zerolab")


def test_the_lab_comes_back_after_a_power_cut(lab):
    lab.zerolab("sandbox", "down")
    lab.zerolab("status", "local", status=3)
    assert drift(lab, "unknown")["changes"] == []
    lab.zerolab("sandbox", "up")
    lab.pulumi(*UP, "--expect-no-changes")
    assert lab.report("verify", "local", "--wait", "300")["ok"]
    drift(lab, "clean")


def test_no_secret_is_readable_in_the_state_or_any_log(lab):
    kubeconfig = lab.pulumi("stack", "output", "kubeconfig", "--show-secrets", secret=True).stdout
    secrets = {
        **lab.secrets,
        "encoded hub token": base64.b64encode(lab.secrets["hub token"].encode()).decode(),
        "client key": yaml.safe_load(kubeconfig)["users"][0]["user"]["client-key-data"][100:160],
        "ssh key": (lab.folder / ".zerolab/sandbox/local/id_ed25519").read_text().splitlines()[4],
    }
    for machine in "cp-1", "worker-1":
        lab.on(machine, "sh", "-c", "journalctl; cat /var/log/pods/*/*/*.log")
    files = [
        *lab.state.rglob("*"),
        *lab.folder.glob("stacks/*"),
        *lab.folder.glob(".zerolab/sandbox/local/exports/**/*.log"),
    ]
    texts = {f"output {index}": text for index, text in enumerate(lab.printed)}
    for file in filter(Path.is_file, files):
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        texts[str(file)] = content.decode(errors="replace")
    assert any(
        "ai-training-quota" in text for name, text in texts.items() if name.endswith("local.json")
    )
    assert [
        (what, where)
        for what, secret in secrets.items()
        for where, text in texts.items()
        if secret in text
    ] == []
    join_token = re.compile(r"token\W{1,4}[a-z0-9]{6}\.[a-z0-9]{16}\b")
    assert [where for where, text in texts.items() if join_token.search(text)] == []


@pytest.mark.before_long
def test_destroy_completes_once_storage_is_unprotected_and_keeps_the_files(lab):
    lab.on("cp-1", "touch", f"{SHARED}/precious")
    refused = lab.pulumi("destroy", "--yes", status=None)
    assert refused.returncode != 0
    assert "protect" in refused.stdout + refused.stderr
    assert lab.report("verify", "local")["ok"]

    for _ in "running", "waiting":  # neither KubeRay's finalizers nor Kueue's may hang it
        lab.zerolab("train", "local", "endless", "--detach")
    lab.pulumi("state", "unprotect", "--all", "--yes")
    lab.pulumi(*DESTROY)
    assert not json.loads(lab.pulumi("stack", "export").stdout)["deployment"].get("resources")
    assert "is not deployed" in str(drift(lab, "unknown"))
    lab.on("cp-1", "test", "-e", f"{SHARED}/precious")
    for machine in "cp-1", "worker-1":
        lab.on(machine, "test", "!", "-e", "/etc/kubernetes/kubelet.conf")


def give_gpus(lab, machine, address, count):
    sandbox = lab.folder / ".zerolab/sandbox/local"
    (devices := sandbox / "machines" / machine / "dev").mkdir()
    (devices / "stand-in-gpus").write_text(str(count))
    shutil.copytree(gpu_kit(), sandbox / "exports" / address / "kit")
    lab.on(machine, "cp", "-a", "/srv/kit/.", "/")


@pytest.mark.before_long
def test_the_same_machines_as_ssh_hosts(lab):
    nodes = {
        "cp-1": {"role": "control-plane", "address": "10.200.0.10"},
        "worker-1": {"address": "10.200.0.11", "cores": 2, "memory": "12Gi"},
    }
    nodes["worker-1"]["gpus"] = {"model": "rtx-3090", "count": 4}
    give_gpus(lab, "worker-1", "10.200.0.11", 4)
    ssh = {"user": "ops", "key_file": ".zerolab/sandbox/local/id_ed25519"}
    shared = {"storage": {"protect": False}, "users": {"ada": {"gpus": 2}, "ben": {}}}
    shared["kubernetes"] = versions.SANDBOX_KUBERNETES  # which the machines have
    lab.add_stack("hosts", {"ssh": ssh, "nodes": nodes, **shared})
    with lab.edited("12Gi", "64Ti", "hosts"):
        assert "set nodes.worker-1.memory:" in lab.pulumi(*UP, stack="hosts", status=None).stdout
    lab.kill_up_during_kubeadm_init("hosts")  # this time kubeadm goes on, and the next up waits
    lab.pulumi(*UP, stack="hosts")
    assert_pods_see_only_their_gpus(lab, {"three": 3, "one": 1, "none": 0})
    # NCCL cannot use a stand-in for the driver.
    checks = lab.report(*INSIDE, "verify", "hosts", status=1)["checks"]
    faults = {check["name"]: check["status"] for check in checks if check["status"] != "ok"}
    assert faults == {"kubernetes": "warning", "all-reduce": "failed", "limits": "skipped"}
    assert "precious" in lab.zerolab(*INSIDE, "ls", "hosts").stdout
    assert "belongs to the lab zerolab/hosts" in lab.pulumi(*UP, status=None).stdout


def test_a_member_at_their_gpu_limit_waits_or_borrows_with_low_and_another_passes(lab):
    def create(name, gpus, queue, **options):
        labels = {"kueue.x-k8s.io/priority-class": "low"} if queue == "low" else {}
        job = hand_made(name, gpus, labels={"kueue.x-k8s.io/queue-name": queue, **labels})
        (lab.folder / ".zerolab/sandbox/local/exports/10.200.0.10/job.json").write_text(
            json.dumps(job)
        )
        account = f"system:serviceaccount:zerolab-system:member-{name[:3]}"
        where = f"--namespace=zerolab-member-{name[:3]}"
        return lab.kubectl(
            "create", "-f", "/srv/job.json", "--as", account, where, **options
        ).stderr

    def delete(name):
        lab.kubectl("delete", "rayjob", name, f"--namespace=zerolab-member-{name[:3]}")

    def waiting():
        return {
            e["job"]: e["why"] for e in lab.report(*INSIDE, "status", "hosts")["queue"] if e["why"]
        }

    assert "more GPUs than its member may hold: 2" in create("ada-0", 3, "member-ada", status=1)
    assert "queue-name: member-ada" in create("ada-0", 3, "default", status=1)
    assert "queue-name: default" in create("ben-0", 1, "member-ada", status=1)
    create("ada-1", 2, "member-ada")
    create("ada-2", 1, "member-ada")
    create("ben-1", 2, "default")
    wait_until(lambda: list(waiting()) == ["ada-2"], "the others to start", 60)
    wait_until(lambda: "GPU limit" in waiting()["ada-2"], "the keeper's answer", 60)
    delete("ben-1")
    assert list(waiting()) == ["ada-2"]  # although two GPUs are free

    def holders():
        nodes = lab.report(*INSIDE, "status", "hosts")["nodes"]
        return sorted(card["job"] or "" for node in nodes for card in node["cards"])

    create("ada-3", 2, "low")
    wait_until(lambda: holders() == ["ada-1", "ada-1", "ada-3", "ada-3"], "the idle GPUs", 90)
    create("ben-2", 1, "default")
    wait_until(lambda: holders() == ["", "ada-1", "ada-1", "ben-2"], "the low job to give way", 90)
    used = lab.report(*INSIDE, "usage", "hosts")["members"]["ada"]
    assert used["gpu_hours"] and used["jobs"] > 3  # with those of the cluster that was destroyed
    for name in "ada-3", "ben-2":
        delete(name)
    delete("ada-1")
    wait_until(lambda: not waiting(), "her turn", 60)
    delete("ada-2")


@pytest.mark.long
def test_drift_sees_gpus_the_driver_and_the_toolkit(lab):
    toolkit = "/etc/nvidia-container-runtime/config.toml"
    setting = "accept-nvidia-visible-devices-envvar-when-unprivileged"
    lab.on("worker-1", "sed", "-i", f"s/{setting} = false/{setting} = true/", toolkit)
    lab.on("worker-1", "rm", "/dev/nvidia3")
    lab.kubectl("label", "node/worker-1", "zerolab.io/gpu-")
    report = drift(lab, "drifted", "hosts")
    lab.on("worker-1", "mknod", "-m", "666", "/dev/nvidia3", "c", "195", "3")
    assert listed(report) == {
        ("machine/worker-1", "GPUs", "4", "3"),
        ("machine/worker-1", toolkit, f"{setting} = false", f"{setting} = true"),
        ("machine/worker-1", "Node label zerolab.io/gpu", "true", None),
    }
    repair(lab, report, "hosts")


@pytest.mark.long
def test_the_timer_tells_of_drift_once_and_of_recovery_once(lab):
    def patch_quota(hard):
        lab.kubectl("patch", "quota/ai-training-quota", "-p", f'{{"spec":{{"hard":{hard}}}}}')

    patch_quota('{"services": "3"}')
    with scheduled(lab, "worker-1", "hosts") as received:
        wait_until(lambda: len(received("/beat")) >= 2, "two checks")
        [message] = received("/hook")
        assert message["title"] == "zerolab hosts: drifted (1 change, 1 warning)"
        assert "ResourceQuota/ai-training-quota spec.hard.services" in message["message"]
        patch_quota('{"services": null}')
        beats = len(received("/beat"))
        wait_until(lambda: len(received("/beat")) >= beats + 3, "three more")
        assert [m["title"] for m in received("/hook")[1:]] == ["zerolab hosts: clean (1 warning)"]


def test_the_same_machines_as_a_cluster_that_exists(lab):
    kubeconfig = lab.pulumi(
        "stack", "output", "kubeconfig", "--show-secrets", stack="hosts", secret=True
    )
    (lab.folder / "kubeconfig").write_text(kubeconfig.stdout)
    platform = "urn:pulumi:hosts::zerolab::zerolab:index:KubeRay::kuberay"
    lab.pulumi(*DESTROY, "--target", platform, "--target-dependents", stack="hosts")
    quota, storage = {"cpu": 1, "memory": "8Gi", "gpus": 4}, {"nfs": f"10.200.0.10:{SHARED}"}
    lab.add_stack("existing", {"kubeconfig": "kubeconfig", "quota": quota, "storage": storage})
    lab.pulumi(*UP, stack="existing")
    report = lab.report(*INSIDE, "verify", "existing", status=1)
    assert "asks for 5 GPUs is refused: exceeded quota" in report["checks"][-3]["message"]
    assert drift(lab, "clean", "existing")["warnings"] == []
    lab.pulumi(*DESTROY, stack="existing")


def test_sandbox_down_leaves_no_process_mount_interface_or_cgroup(lab):
    layout = json.loads((lab.folder / ".zerolab/sandbox/local/layout.json").read_text())
    groups = [Path(group) for group in layout["cgroups"]]
    pids = {
        int(pid) for file in groups[-1].rglob("cgroup.procs") for pid in file.read_text().split()
    }
    assert len(pids) > 20
    # Even while it runs, the host sees none of its mounts or interfaces.
    assert "zerolab" not in Path("/proc/mounts").read_text().replace(str(Path.cwd()), "")
    assert not re.search(
        r": (lan|port\d+|cni0|flannel)\b", subprocess.check_output(["ip", "link"], text=True)
    )

    lab.zerolab("sandbox", "down")
    assert [group for group in groups if group.exists()] == []
    wait_until(lambda: not any(map(psutil.pid_exists, pids)), "the processes to be reaped", 60)
    ports = {
        port for host in layout["hosts"].values() for port in (host["ssh_port"], host["api_port"])
    }
    assert not [
        c for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr.port in ports
    ]

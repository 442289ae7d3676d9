"""These end the shared lab, and then use its machines for the other kinds of lab."""

import base64
import gzip
import json
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import yaml
from gpu_kit import gpu_kit
from gpu_pods import assert_pods_see_only_their_gpus
from lab_project import UP, wait_until

DESTROY = ("destroy", "--yes", "--skip-preview")
SHARED = "/srv/zerolab/shared"
INSIDE = ("sandbox", "exec", "--", "zerolab")


def test_the_lab_comes_back_after_a_power_cut(lab):
    lab.zerolab("sandbox", "down")
    lab.zerolab("status", "local", status=3)
    lab.zerolab("sandbox", "up")
    lab.pulumi(*UP, "--expect-no-changes")
    assert lab.report("verify", "local", "--wait", "300")["ok"]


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


def test_destroy_completes_once_storage_is_unprotected_and_keeps_the_files(lab):
    lab.on("cp-1", "touch", f"{SHARED}/precious")
    refused = lab.pulumi("destroy", "--yes", status=None)
    assert refused.returncode != 0
    assert "protect" in refused.stdout + refused.stderr
    assert lab.report("verify", "local")["ok"]

    lab.zerolab("train", "local", "endless", "--detach")  # a RayJob's finalizer must not hang it
    lab.pulumi("state", "unprotect", "--all", "--yes")
    lab.pulumi(*DESTROY)
    assert not json.loads(lab.pulumi("stack", "export").stdout)["deployment"].get("resources")
    lab.on("cp-1", "test", "-e", f"{SHARED}/precious")
    for machine in "cp-1", "worker-1":
        lab.on(machine, "test", "!", "-e", "/etc/kubernetes/kubelet.conf")


def give_gpus(lab, machine, address, count):
    sandbox = lab.folder / ".zerolab/sandbox/local"
    (devices := sandbox / "machines" / machine / "dev").mkdir()
    (devices / "stand-in-gpus").write_text(str(count))
    shutil.copytree(gpu_kit(), sandbox / "exports" / address / "kit")
    lab.on(machine, "cp", "-a", "/srv/kit/.", "/")


def test_the_same_machines_as_ssh_hosts_and_then_as_a_cluster_that_exists(lab):
    nodes = {
        "cp-1": {"role": "control-plane", "address": "10.200.0.10"},
        "worker-1": {"address": "10.200.0.11", "cores": 2, "memory": "12Gi"},
    }
    nodes["worker-1"]["gpus"] = {"model": "rtx-3090", "count": 4}
    give_gpus(lab, "worker-1", "10.200.0.11", 4)
    ssh = {"user": "ops", "key_file": ".zerolab/sandbox/local/id_ed25519"}
    lab.add_stack("hosts", {"ssh": ssh, "nodes": nodes, "storage": {"protect": False}})
    with lab.edited("12Gi", "64Ti", "hosts"):
        assert "set nodes.worker-1.memory:" in lab.pulumi(*UP, stack="hosts", status=None).stdout
    lab.kill_up_during_kubeadm_init("hosts")  # this time kubeadm goes on, and the next up waits
    lab.pulumi(*UP, stack="hosts")
    assert_pods_see_only_their_gpus(lab, {"three": 3, "one": 1, "none": 0})
    # NCCL cannot use a stand-in for the driver.
    checks = lab.report(*INSIDE, "verify", "hosts", status=1)["checks"]
    assert [check["name"] for check in checks if check["status"] != "ok"] == ["all-reduce"]
    assert "precious" in lab.zerolab(*INSIDE, "ls", "hosts").stdout
    assert "belongs to the lab zerolab/hosts" in lab.pulumi(*UP, status=None).stdout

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
    assert "asks for 5 GPUs is refused: exceeded quota" in report["checks"][-1]["message"]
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

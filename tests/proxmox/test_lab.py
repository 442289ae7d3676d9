"""From no VMs to a trained model, and each edit after that. The tests share one lab, in order."""

import json
import subprocess

import pytest
from fake_proxmox.vms import power
from gpu_kit import DRIVERS
from gpu_pods import assert_pods_see_only_their_gpus
from lab_project import UP, wait_until
from proxmox.booted import CP, GPU_2, SHARED, deployed_lab
from proxmox.provider import needs_provider

from zerolab import versions

pytestmark = [needs_provider, pytest.mark.timeout(2400)]


@pytest.fixture(scope="module")
def lab():
    with deployed_lab() as project:
        yield project


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def away(lab):
    return [n["metadata"]["name"] for n in lab.objects("nodes") if n["spec"].get("unschedulable")]


def test_one_up_goes_from_no_vms_to_a_trained_model(lab):
    assert lab.gpus() == {"cp-1": 0, "gpu-1": 2, "gpu-2": 2}
    report = lab.report("verify", "local")
    others = {name: status for name, status in statuses(report).items() if status != "ok"}
    # Kubernetes 1.34 is out of support, and this lab has no members.
    assert others == {"kubernetes": "warning", "isolation": "skipped", "limits": "skipped"}
    assert f"gpu-2 has 2 x Stand-in with driver {DRIVERS['580']}" in str(report)
    trained = lab.report("train", "local", "tiny")
    assert (trained["status"], trained["steps"]) == ("succeeded", 6)
    lab.on("cp-1", "test", "-s", trained["model_path"].replace("/shared", SHARED) + "/config.json")
    assert lab.sh("cp-1", f"findmnt -no FSTYPE {SHARED}") == "xfs"
    assert lab.sh("gpu-1", "findmnt -no FSTYPE /var/lib/zerolab/scratch") == "xfs"


@pytest.mark.parametrize("options", [(), ("--refresh",)])
def test_a_second_up_shows_no_change(lab, options):
    count = len(lab.pve.requests)
    assert lab.up("--expect-no-changes", *options) == lab.writes(count) == []


def test_guests_are_held_and_have_the_campus_settings(lab):
    held = lab.sh("gpu-1", "apt-mark showhold").split()
    assert {"containerd", "nvidia-utils-580-server", "nvidia-container-toolkit"} < set(held)
    assert "10.200.0.1:3128" in lab.sh("gpu-1", "apt-config dump Acquire::https::Proxy")
    environment = lab.sh("gpu-1", "systemctl show containerd -p Environment")
    assert "HTTPS_PROXY=http://10.200.0.1:3128" in environment and "10.200.0.0/24" in environment
    assert "NTP=10.200.0.1" in lab.sh("gpu-1", "cat /etc/systemd/timesyncd.conf.d/*")
    ca = lab.pve.ca_file.read_text().strip()
    for bundle in (
        "/etc/ssl/certs/ca-certificates.crt",
        "/var/lib/zerolab/environments/ca-bundle.crt",
    ):
        assert ca in lab.sh("gpu-1", f"cat {bundle}")
    at_boot = lab.sh("gpu-1", "cat /etc/modules-load.d/zerolab.conf /etc/sysctl.d/90-zerolab.conf")
    assert "br_netfilter" in at_boot and "bridge-nf-call-iptables = 1" in at_boot
    assert "PROXY" not in lab.sh("cp-1", "cat /etc/kubernetes/manifests/*")


def test_pods_see_the_gpus_that_they_asked_for_and_a_fifth_is_refused(lab):
    lab.edit({"quota": {}, "runs.tiny.check_memory": False})  # these VMs have no room for CUDA
    assert lab.up() == []
    assert_pods_see_only_their_gpus(lab, {"two": 2, "one": 1, "another": 1, "none": 0})


def test_verify_says_so_when_nccl_cannot_use_the_cards(lab):
    """As it cannot here, where the driver is a stand-in."""
    report = lab.report("verify", "local", status=1)
    [failed] = (check for check in report["checks"] if check["status"] == "failed")
    assert failed["name"] == "all-reduce" and "failed on gpu-" in failed["message"]
    lab.edit({"quota.gpus": 0})
    lab.up()


def test_growing_storage_grows_the_filesystem_without_a_restart(lab):
    lab.edit({"storage.size": "5Gi"})
    assert lab.up() == []
    assert lab.sh("cp-1", f"df -BG --output=size {SHARED} | tail -1") == "5G"


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("pod_cidr: 172.28.0.0/16", "pod_cidr: 172.30.0.0/16", "cannot change from 172.28.0.0/16"),
        ("size: 5Gi", "size: 4Gi", "cannot shrink"),
        ("address: 10.200.0.21", "address: 10.200.0.21\n        role: control-plane", "has one"),
        ("kubernetes: 1.34.3", "kubernetes: 1.36", "cannot skip to 1.36"),
    ],
)
def test_an_edit_that_is_not_safe_is_refused(lab, key, value, words):
    with lab.edited(key, value):
        assert words in lab.said("preview", fails=True)


def test_a_reboot_is_announced_and_is_a_clean_shutdown(lab):
    lab.edit({"nodes.gpu-1.memory": "14Gi"})
    assert "gpu-1 will be shut down and started again" in lab.said("preview")
    cordoned = []
    lab.pve.before = lambda call, _: call.endswith("/shutdown") and cordoned.append(away(lab))
    assert lab.up() == [("shutdown", "gpu-1"), ("start", "gpu-1")]
    lab.pve.before = None
    assert (cordoned, away(lab)) == ([["gpu-1"]], [])
    assert lab.gpus()["gpu-1"] == 2


def test_a_node_with_fewer_gpus_than_declared_fails_the_deploy(lab):
    lab.pve.guests.dead_cards = 1
    lab.edit({"nodes.gpu-2.memory": "14Gi"})
    said = lab.said(*UP, fails=True)
    lab.pve.guests.dead_cards = 0
    power(lab.pve, GPU_2, "reboot")
    lab.up()
    assert "on gpu-2: nvidia-smi finds 1 of the 2 GPUs" in said


def test_a_new_driver_rolls_out_node_by_node(lab):
    lab.edit({"nvidia.driver": 590})
    assert "gpu-2 may be rebooted, for driver 590" in lab.said("preview")
    lab.up()
    for name in "gpu-1", "gpu-2":
        assert lab.sh(name, "nvidia-smi --query-gpu=driver_version").split() == [DRIVERS["590"]] * 2
    assert away(lab) == []
    first_back = lab.sh("gpu-1", "stat -c %Y /run/nvidia-module")
    assert first_back <= lab.sh("gpu-2", "stat -c %Y /var/lib/zerolab/driver")
    with lab.edited("driver: 590", "driver: 590.99.01"):
        assert f"offers driver {DRIVERS['590']} in place" in lab.said(*UP, fails=True)
    lab.up()


def test_certificates_renew(lab):
    short = {"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration"}
    short |= {"kubernetesVersion": versions.SANDBOX_KUBERNETES, "certificateValidityPeriod": "240h"}
    renew = "kubeadm certs renew apiserver --config /tmp/short"
    lab.sh("cp-1", f"echo '{json.dumps(short)}' >/tmp/short && {renew}")
    served = "openssl s_client -connect 127.0.0.1:6443 </dev/null"
    served += " | openssl x509 -noout -checkend 30000000"
    wait_until(lambda: lab.on("cp-1", "sh", "-c", served, status=None).returncode, "the short one")
    assert lab.up("--refresh") == []
    lab.sh("cp-1", served)
    assert lab.changes("--refresh") == {}


def test_adding_a_node_touches_no_other_and_removing_it_drains_it(lab):
    lab.edit({"nodes.extra": {"host": "pve2", "address": "10.200.0.23", "disk": "30Gi"}})
    lab.edit({"nodes.extra.cores": 2, "nodes.extra.memory": "12Gi"})
    touched = {name for name in lab.changes() if "extra" not in name}
    touched -= {"cluster-resume", *(f"machines_firewall-{name}" for name in lab.gpus())}
    queue = {"zerolab", "zerolab-queue", "zerolab-queue-plain"}
    assert touched <= {"storage-export", "ai-training-quota", "lab-limits", "run-tiny", *queue}
    # As a day later, when every earlier join token has run out.
    tokens = "--field-selector=type=bootstrap.kubernetes.io/token"
    lab.kubectl("delete", "secrets", "--namespace=kube-system", tokens)
    assert lab.up() == [("start", "extra")]
    assert "extra" in lab.gpus()

    there = json.dumps({"spec": {"nodeName": "extra", "terminationGracePeriodSeconds": 1}})
    pod = ("--namespace=default", f"--image={versions.RAY_IMAGE}", f"--overrides={there}")
    lab.kubectl("run", "tenant", *pod, "--", "sleep", "infinity")
    evicted = 'subresource="eviction"'
    assert evicted not in lab.kubectl("get", "--raw", "/metrics").stdout
    lab.edit({"nodes.extra": None})
    assert lab.up() == [("power cut", "extra"), ("destroy", "extra")]
    assert "extra" not in lab.gpus()
    assert evicted in lab.kubectl("get", "--raw", "/metrics").stdout


def test_a_vm_that_was_deleted_by_hand_is_rebuilt_and_rejoins(lab):
    # The worst case: it takes every CoreDNS pod along, and its image gives it the same machine id.
    lab.kubectl("cordon", "cp-1", "gpu-1")
    lab.kubectl("delete", "pods", "--namespace=kube-system", "--selector=k8s-app=kube-dns")
    lab.kubectl("rollout", "status", "--namespace=kube-system", "deployment/coredns")
    lab.kubectl("uncordon", "cp-1", "gpu-1")
    power(lab.pve, GPU_2, "stop")
    lab.pve.guests.destroy(GPU_2)
    del lab.pve.vms[GPU_2]
    assert lab.up("--refresh") == [("start", "gpu-2")]
    assert lab.gpus()["gpu-2"] == 2
    assert lab.report("verify", "local")["ok"]


def test_a_dead_machine_can_be_removed(lab):
    power(lab.pve, GPU_2, "stop")
    lab.edit({"nodes.gpu-2": None, "runs.tiny.workers": 1})
    assert lab.up() == [("destroy", "gpu-2")]
    assert list(lab.gpus()) == ["cp-1", "gpu-1"]


def test_a_new_ssh_key_replaces_nothing_and_the_old_one_stops_working(lab):
    old, lab.key = lab.key, lab.key.with_name("new-key")
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", lab.key], check=True)
    lab.run("sh", "-c", 'pulumi config set -s local --secret zerolab:ssh_key <"$0"', lab.key)
    assert set(lab.changes().values()) == {"update"}
    assert "started again, for the SSH key" in lab.said("preview")
    assert {kind for kind, _ in lab.up()} == {"shutdown", "start"}
    assert away(lab) == []
    lab.on("gpu-1", "true")
    new, lab.key = lab.key, old
    lab.on("gpu-1", "true", status=255)
    lab.key = new


def test_the_lab_comes_back_by_itself_after_a_power_cut(lab):
    for action in "stop", "start":
        for vm_id, vm in lab.pve.vms.items():
            if action == "stop" or vm.config["onboot"]:
                power(lab.pve, vm_id, action)
    assert lab.report("verify", "local", "--wait", "600")["ok"]
    assert lab.changes("--refresh") == {}


def test_destroy_keeps_the_machine_with_shared_and_the_next_up_reuses_it(lab):
    checkpoints = f"cd {SHARED} && find runs/tiny/*/checkpoints -type f | sort | xargs sha256sum"
    before = lab.sh("cp-1", checkpoints)
    lab.pulumi("destroy", "--yes", "--exclude-protected")
    assert list(lab.pve.vms) == [CP]
    assert lab.up() == [("start", "gpu-1")]
    assert before == lab.sh("cp-1", checkpoints) != ""
    assert "tiny" in lab.zerolab("ls", "local", "runs").stdout


def test_no_secret_is_in_the_state_or_in_what_was_printed(lab):
    secrets = (min(lab.pve.tokens)[-36:], "PRIVATE KEY", "client-key-data")
    texts = [*lab.printed, *(file.read_text() for file in lab.state.rglob("local*.json"))]
    assert [secret for secret in secrets for text in texts if secret in text] == []


def test_without_protection_destroy_leaves_nothing(lab):
    lab.edit({"storage.protect": False})
    lab.up()
    lab.pulumi("destroy", "--yes")
    assert (lab.pve.vms, lab.pve.mappings, lab.pve.hosts["pve1"].files) == ({}, {}, set())

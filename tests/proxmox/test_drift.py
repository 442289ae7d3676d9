"""Drift in VMs and what only they have, repaired by the real provider. One lab, in order."""

import json
import threading

import pytest
from drift_checks import drift, listed, repair, settled
from fake_proxmox.model import EVERYTHING, GIB, ApiError
from fake_proxmox.shell import detach
from fake_proxmox.vms import power
from gpu_kit import DRIVERS
from proxmox.booted import CP, GPU_1, GPU_2, SHARED, deployed_lab
from proxmox.provider import needs_provider

from zerolab import versions

pytestmark = [needs_provider, pytest.mark.timeout(2400)]

FIRST, SECOND = (f"zerolab-{GPU_2}-0000-0{bus}-00" for bus in (1, 2))
SUPPORT = ("kubernetes", "support")  # of the version that the stand-in image has


def warned_of(report):
    return {(warning["resource"], warning["field"]) for warning in report["warnings"]}


@pytest.fixture(scope="module")
def lab():
    with deployed_lab() as project:
        yield project


def test_a_new_lab_is_clean_and_proxmox_is_only_read(lab, monkeypatch):
    count = len(lab.pve.requests)
    monkeypatch.delitem(lab.env, "PROXMOX_VE_API_TOKEN")  # a schedule then takes the state's
    report = drift(lab, "clean")
    assert (warned_of(report), report["steps"], lab.writes(count)) == ({SUPPORT}, [], [])


def test_what_pulumi_can_undo_and_the_reboots_that_it_takes(lab):
    vms = lab.pve.vms
    vms[GPU_1].config |= {"memory": "8192", "cores": 1}
    del vms[GPU_1].config["hostpci1"]
    power(lab.pve, GPU_1, "reboot")
    vms[CP].config |= {"onboot": 0, "protection": 0, "net0": vms[CP].config["net0"] + ",tag=7"}
    lab.pve.mappings[FIRST]["map"][0] = lab.pve.mappings[FIRST]["map"][0].replace("p=1", "p=8")
    report = settled(lab)
    assert listed(report) == {
        ("vm/gpu-1", "memory", "13312", "8192"),
        ("vm/gpu-1", "cores", "2", "1"),
        ("vm/gpu-1", "hostpci1", f"mapping=zerolab-{GPU_1}-0000-02-00,pcie=1", None),
        ("machine/gpu-1", "GPUs", "2", "1"),
        ("vm/cp-1", "onboot", "1", None),
        ("vm/cp-1", "protection", "1", None),
        ("vm/cp-1", "net0.tag", None, "7"),
        (f"mapping/{FIRST}", "iommugroup", "1", "8"),
    }
    assert {"resource": "VmLegacy/gpu-1", "action": "update"} in report["steps"]
    assert {caution.split()[0] for caution in report["cautions"]} == {"gpu-1"}

    lab.pulumi("refresh", "--yes", "--skip-preview")
    assert listed(drift(lab, "drifted")) == listed(report)
    lab.pve.guests.events.clear()
    repair(lab, report)
    assert lab.pve.guests.events == [("shutdown", "gpu-1"), ("start", "gpu-1")]


def test_what_takes_a_command_on_the_host(lab):
    vms = lab.pve.vms
    vms[GPU_1].config |= {"scsi2": (disk := "local-lvm:vm-1-disk-9,size=8G"), "memory": "4096"}
    vms[GPU_2].config["scsi0"] = vms[GPU_2].config["scsi0"].replace("=30G", "=32G")
    notes, vms[GPU_2].config["description"] = vms[GPU_2].config["description"], "mine"
    detach(lab.pve, CP, "virtio0")
    del lab.pve.mappings[SECOND]
    report = drift(lab, "drifted")
    assert listed(report) == {
        ("vm/gpu-1", "scsi2", None, disk),
        ("vm/gpu-1", "memory at the next boot", "13312", "4096"),
        ("vm/gpu-2", "scsi0.size", "30Gi", "32Gi"),
        ("vm/gpu-2", "description", notes, "mine"),
        ("vm/cp-1", "virtio0", "2Gi on local-lvm", None),
        (f"mapping/{SECOND}", "exists", "true", "false"),
    }
    volume = vms[CP].config["unused0"]
    lab.pve.guests.events.clear()
    repair(lab, report)
    assert (report["cautions"], lab.pve.guests.events) == ([], [])
    assert volume in vms[CP].config["virtio0"]


def test_a_disk_that_is_not_mounted_and_another_driver(lab):
    scratch = "/var/lib/zerolab/scratch"
    lab.sh("gpu-1", f"umount {scratch} && systemctl stop qemu-guest-agent")
    lab.sh("cp-1", f"umount --lazy {SHARED} && touch {SHARED}/lost")
    packages = "nvidia-utils-590-server nvidia-headless-no-dkms-590-server-open"
    lab.sh(
        "gpu-2", f"apt-mark unhold $(apt-mark showhold | grep 580); apt-get install -y {packages}"
    )
    lab.sh("gpu-2", "rm /run/nvidia-m*")
    report = drift(lab, "drifted")
    device = "/dev/disk/by-id/virtio-zerolab-"
    assert listed(report) >= {
        ("machine/gpu-1", f"mount at {scratch}", f"{device}scratch", None),
        ("machine/gpu-1", "service qemu-guest-agent", "active", "inactive"),
        ("machine/cp-1", f"mount at {SHARED}", f"{device}shared", "files on the system disk"),
        ("machine/gpu-2", "driver version", DRIVERS["580"], DRIVERS["590"]),
    }
    assert "gpu-2 will be rebooted, for its driver" in report["cautions"]
    repair(lab, report)
    assert lab.sh("gpu-2", "nvidia-smi --query-gpu=driver_version").split()[0] == DRIVERS["580"]
    lab.on("cp-1", "test", "-e", f"{SHARED}.without-its-disk/lost")


def test_a_stopped_vm_and_a_deleted_one_are_drift_and_not_unknown(lab):
    power(lab.pve, GPU_1, "stop")
    power(lab.pve, GPU_2, "stop")
    lab.pve.guests.destroy(GPU_2)
    del lab.pve.vms[GPU_2]
    report = drift(lab, "drifted")
    assert listed(report) == {
        ("vm/gpu-1", "power", "running", "stopped"),
        ("vm/gpu-2", "exists", "true", "false"),
    }
    assert report["cautions"] == ["gpu-2 will be a new VM, with empty disks"]
    repair(lab, report)


def test_a_stopped_control_plane(lab):
    power(lab.pve, CP, "shutdown")
    report = drift(lab, "drifted")
    assert listed(report) == {("vm/cp-1", "power", "running", "stopped")}
    repair(lab, report)


def test_old_certificates_and_full_storage_are_warnings(lab):
    short = {"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration"}
    short |= {"kubernetesVersion": versions.SANDBOX_KUBERNETES, "certificateValidityPeriod": "240h"}
    renew = "kubeadm certs renew apiserver --config /tmp/short"
    lab.sh("cp-1", f"echo '{json.dumps(short)}' >/tmp/short && {renew}")
    lab.sh("cp-1", f"fallocate -l 1800M {SHARED}/big")
    lab.pve.hosts["pve2"].datastores["local-lvm"] |= {"used": 95 * GIB, "avail": 5 * GIB}
    report = drift(lab, "clean")
    assert warned_of(report) == {
        SUPPORT,
        ("machine/cp-1", "certificate /etc/kubernetes/pki/apiserver.crt"),
        ("machine/cp-1", f"space in {SHARED}"),
        ("host/pve2", "space in local-lvm"),
    }
    lab.sh("cp-1", f"rm {SHARED}/big")
    lab.pve.hosts["pve2"].datastores["local-lvm"] |= {"used": 100 * GIB, "avail": 900 * GIB}
    lab.up("--refresh")
    assert warned_of(drift(lab, "clean")) == {SUPPORT}


def test_proxmox_that_does_not_answer_is_unknown_and_the_rest_is_reported(lab):
    def refuse(*_):
        raise ApiError("Connection refused", 595)

    lab.kubectl("label", "quota/ai-training-quota", "a=b")
    found = {("ResourceQuota/ai-training-quota", "metadata.labels.a", None, "b")}
    lab.pve.before = refuse
    assert listed(drift(lab, "unknown")) == found
    thawed = threading.Event()
    lab.pve.before = lambda *_: thawed.wait() and None
    assert listed(drift(lab, "unknown")) == found
    thawed.set()
    grants = lab.pve.grants
    lab.pve.before, lab.pve.grants = None, {"/": EVERYTHING - {"VM.Audit"}}
    report = drift(lab, "unknown")
    assert (listed(report), "lacks VM.Audit" in str(report["unknown"])) == (found, True)
    lab.pve.grants = grants
    lab.kubectl("label", "quota/ai-training-quota", "a-")
    secrets = (min(lab.pve.tokens)[-36:], "PRIVATE KEY", "client-key-data")
    assert [secret for secret in secrets for text in lab.printed if secret in text] == []

"""The real provider against the fake, with the VMs alone: nothing boots in them."""

import copy
import json
from dataclasses import replace

import pytest
from fake_proxmox import TOKEN, Vm
from fake_proxmox.model import CHANGE_VMS, EVERYTHING
from installs import install_without_torch, portable_python, release_source
from lab_project import UP
from labs import example_on
from proxmox.provider import ProxmoxProject, needs_provider

pytestmark = needs_provider

CP, GPU_1, GPU_2 = 100002010, 100002011, 100002012
POOL = "zerolab-local-192.0.2.10"
DESTROY = ("destroy", "--yes", "--skip-preview")
NO_CLUSTER = """#!/bin/sh
cat >/dev/null
"""
PROGRAM = """
import pulumi
from zerolab.components.config import checked_plan, without_traceback

try:
    from zerolab.components.machines.preflight import checked_survey
    from zerolab.components.machines.vms import Vms
except ImportError:  # one test runs the release
    from zerolab.components.preflight import checked_survey
    from zerolab.components.vms import Vms

stack, plan = checked_plan()
with without_traceback():
    survey = checked_survey(stack, plan)
Vms("vms", stack, plan, survey, pulumi.Config("zerolab").get_secret("ssh_key"))
"""


@pytest.fixture
def start(pve, tmp_path):
    def project(name="first", programs=None, **changes):
        made = ProxmoxProject(tmp_path / name / "project", pve, programs)
        # Before a restart, the stack would ask the control plane's address for its jobs.
        (made.own_programs / "ssh").write_text(NO_CLUSTER)
        (made.own_programs / "ssh").chmod(0o755)
        (made.folder / "__main__.py").write_text(PROGRAM)
        made.add_stack("local", example_on(pve, runs={}, **changes))
        return made

    yield project
    invalid = (call for call, _, _, status in pve.requests if status in (400, 501))
    assert set(invalid) <= {"GET /cluster/nextid"}  # which is how it says "taken"


def stranger():
    config = {"name": "payroll", "scsi0": "local-lvm:vm-1-disk-0,size=8G"}
    return Vm("pve1", config)


def test_the_privileges_that_the_doctor_asks_for_carry_a_lab_through_its_life(start, pve):
    lab = start(
        nodes__gpu_2__scratch="100Gi", network__vlan=40, network__mtu=1400, network__dns="192.0.2.9"
    )
    pve.grants, pve.pools = {}, set()
    pve.run_pveum(lab.zerolab("doctor", "local", status=1).stdout)
    pve.requests.clear()
    lab.pulumi(*UP)
    assert {vm_id: vm.held for vm_id, vm in pve.vms.items() if vm.status == "running"} == {
        CP: [],
        GPU_1: ["0000:01:00.0", "0000:02:00.0"],
        GPU_2: ["0000:01:00.0", "0000:02:00.0"],
    }
    assert {vm.pool for vm in pve.vms.values()} == {POOL}
    assert "warning" not in lab.zerolab("doctor", "local").stdout
    assert lab.changes() == lab.changes("--refresh") == {}

    pve.vms[GPU_1].config["scsi0"] = pve.vms[GPU_1].config["scsi0"].replace("=100G", "=50G")
    pve.vms[GPU_2].config["args"] = window = "-fw_cfg name=opt/ovmf/X-PciMmio64Mb,string=2097152"
    assert lab.changes("--refresh") == {"gpu-1": "update"}
    lab.pulumi(*UP, "--refresh")

    lab.edit({"storage.protect": False, "nodes.gpu-2.scratch": None, "nodes.gpu-1.cores": 4})
    lab.edit({"network.vlan": 41, "nodes.gpu-2.gpus.pci": ["0000:02:00"]})
    cards = [vm.config["net0"].split(",")[0] for vm in pve.vms.values()]
    lab.pulumi(*UP)
    assert (pve.vms[GPU_2].held, pve.vms[GPU_2].config["args"]) == (["0000:02:00.0"], window)
    assert [vm.config["net0"].split(",")[0] for vm in pve.vms.values()] == cards
    assert lab.changes() == lab.changes("--refresh") == {}
    lab.pulumi(*DESTROY)
    assert (pve.vms, pve.mappings, pve.hosts["pve1"].files) == ({}, {}, set())
    assert [request for request in pve.requests if request[3] == 403] == []


def test_a_released_lab_moves_into_the_pool_and_keeps_its_vms(start, pve, tmp_path):
    programs = install_without_torch(tmp_path, portable_python(), release_source())
    lab = start(programs=programs, storage__protect=False)
    pve.grant_as_the_release_did()
    lab.pulumi(*UP)
    before, count = copy.deepcopy(pve.vms), len(pve.requests)

    install_without_torch(tmp_path, portable_python())
    assert "the token may change every VM" in lab.said(*UP)
    pve.run_pveum(lab.zerolab("doctor", "local").stdout)
    assert not pve.privileges("/vms/300") & CHANGE_VMS
    assert "warning" not in lab.zerolab("doctor", "local").stdout
    assert lab.changes() == lab.changes("--refresh") == {}
    lab.pulumi(*UP, "--refresh")
    assert pve.vms == {vm_id: replace(vm, pool=POOL) for vm_id, vm in before.items()}
    assert lab.writes(count) == []

    lab.edit({"nodes.gpu-2.disk": "200Gi"})
    lab.pulumi(*UP)
    lab.pulumi(*DESTROY)
    assert pve.vms == {}


def test_a_new_token_and_image_touch_no_vm_and_a_new_address_replaces_one(start, pve):
    lab = start()
    lab.pulumi(*UP)
    before, count = copy.deepcopy(pve.vms), len(pve.requests)
    pve.tokens = {token := "zerolab@pve!second=11111111-2222-3333-4444-555555555555"}
    lab.pulumi("config", "set", "--secret", "zerolab:proxmox_token", token)
    lab.edit({"proxmox.image": {"url": "https://example.org/new.img", "sha256": "a" * 64}})
    assert {name for name, op in lab.changes().items() if op != "update"} == {
        "image-pve1",
        "image-pve2",
    }
    lab.pulumi(*UP)
    assert pve.vms == before
    assert all("/storage/" in path for path in lab.writes(count))
    assert lab.report("doctor", "local")["ok"]
    state = "".join(file.read_text() for file in lab.state.rglob("local*.json"))
    assert "gpu-1-seal" in state
    assert [secret for secret in (TOKEN[-36:], token[-36:], "PRIVATE KEY") if secret in state] == []

    lab.edit({"nodes.gpu-2.address": "192.0.2.99"})
    assert "will be deleted, and replaced by a new VM 100002099" in lab.said("preview")
    lab.pulumi(*UP)
    assert {vm_id: len(vm.held) for vm_id, vm in pve.vms.items()} == {CP: 0, GPU_1: 2, 100002099: 2}


@pytest.mark.parametrize("visible", [True, False])
def test_a_strangers_vm_that_appears_during_the_deploy_is_not_adopted(start, pve, visible):
    def appear(call, parameters):
        if parameters.get("vmid") == str(CP) and call.startswith("POST"):
            pve.vms[GPU_1] = stranger()
            pve.grants[f"/vms/{GPU_1}"] = EVERYTHING - (set() if visible else {"VM.Audit"})

    lab, pve.before = start(storage__protect=False), appear
    assert f"VM {GPU_1} (" in lab.said(*UP, fails=True)
    lab.pulumi(*DESTROY)
    assert pve.vms == {GPU_1: stranger()}


def appearing_at_the_last_moment(pve, vm):
    def appear(call, parameters):
        if parameters.get("vmid") == str(GPU_1) and call.startswith("POST"):
            pve.vms.setdefault(GPU_1, vm)

    return appear


def test_one_that_wins_the_very_last_moment_is_never_deleted(start, pve):
    lab = start(storage__protect=False)
    pve.before = appearing_at_the_last_moment(pve, replace(stranger(), pool=POOL))
    assert "was not created by this stack" in lab.said(*UP, fails=True)
    assert "was not created by this stack" in lab.said(*DESTROY, fails=True)
    assert pve.vms[GPU_1].config["name"] == "payroll"


def test_outside_the_pool_such_a_vm_is_not_even_changed(start, pve):
    lab = start(storage__protect=False)
    pve.before = appearing_at_the_last_moment(pve, stranger())
    assert f"Permission check failed (/vms/{GPU_1}" in lab.said(*UP, fails=True)
    lab.said(*DESTROY, fails=True)
    assert pve.vms[GPU_1] == stranger()


def test_an_id_that_was_taken_over_later_is_neither_changed_nor_deleted(start, pve):
    lab = start(storage__protect=False)
    lab.pulumi(*UP)
    pve.vms[GPU_1] = stranger()
    lab.said(*UP, "--refresh", fails=True)
    lab.said(*DESTROY, "--continue-on-error", fails=True)
    assert pve.vms[GPU_1] == stranger()


def test_a_second_state_cannot_take_a_lab_and_a_second_lab_does_not_disturb_it(start, pve):
    start().pulumi(*UP)
    first = copy.deepcopy((pve.vms, pve.mappings, pve.hosts))
    assert "was not created by this stack's state" in start("copy").said("preview", fails=True)

    nodes = {
        "cp-1": {"role": "control-plane", "host": "pve1", "address": "192.0.2.20"},
        "gpu-1": {"host": "pve1", "address": "192.0.2.21"},
    }
    other = start("other", nodes=nodes, storage__protect=False)
    other.pulumi(*UP)
    assert len(pve.vms) == 5
    other.pulumi(*DESTROY)
    assert (pve.vms, pve.mappings, pve.hosts) == first


def test_unprotecting_pulumis_state_alone_does_not_cut_the_power_of_shared(start, pve):
    lab = start()
    lab.pulumi(*UP)
    lab.pulumi("state", "unprotect", "--all", "--yes")
    assert "storage.protect: false" in lab.said(*DESTROY, fails=True)
    assert pve.vms[CP].status == "running"


def test_vms_are_cloned_from_a_template_and_outlive_it(start, pve):
    config = {"name": "noble", "template": 1, "scsi0": "local-lvm:base-9000-disk-0,size=3584M"}
    pve.vms[9000] = Vm("pve1", {**config, "ide2": "local-lvm:vm-9000-cloudinit,media=cdrom"})
    lab = start(proxmox__template=9000)
    lab.edit({"nodes.gpu-2": None})
    lab.pulumi(*UP)
    assert pve.hosts["pve1"].files == set()
    vm = pve.vms[GPU_1]
    assert (vm.config["bios"], vm.config["machine"], len(vm.held)) == ("ovmf", "q35", 2)
    assert "size=100G" in vm.config["scsi0"] and "efidisk0" in vm.config
    assert [key for key, value in vm.config.items() if "cloudinit" in str(value)] == ["scsi1"]
    assert "serial=zerolab-shared" in pve.vms[CP].config["virtio0"], json.dumps(pve.vms[CP].config)
    del pve.vms[9000]
    assert lab.changes() == lab.changes("--refresh") == {}
    lab.edit({"proxmox.template": None})
    assert lab.changes() == {"image-pve1": "create"}

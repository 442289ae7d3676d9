"""Edits to a lab whose VMs exist."""

import pytest
from fake_proxmox import Vm
from fake_proxmox.model import CHANGE_VMS, EVERYTHING, POOL
from labs import example_on


@pytest.fixture
def deployed(pve):
    """As the provider leaves the four-GPU example."""
    for name, host, last in ("cp-1", "pve1", 10), ("gpu-1", "pve1", 11), ("gpu-2", "pve2", 12):
        vm_id, gpu = 100002000 + last, name != "cp-1"
        notes = f"zerolab node {name} of the lab lab at 192.0.2.10, owner 01. Keep this line.\n"
        config = {
            "name": name,
            "cpu": "host",
            "description": notes,
            "cores": 9 if gpu else 2,
            "memory": "36864" if gpu else "4096",
            "net0": "virtio=BC:24:11:00:00:01,bridge=vmbr0,firewall=0",
            "ipconfig0": f"gw=192.0.2.1,ip=192.0.2.{last}/24",
            "scsi0": f"local-lvm:vm-{vm_id}-disk-1,size={100 if gpu else 40}G",
        }
        if not gpu:
            config |= {"protection": 1, "virtio0": f"local-lvm:vm-{vm_id}-disk-2,size=500G"}
        for slot in range(2 * gpu):
            mapping = f"zerolab-{vm_id}-0000-0{slot + 1}-00"
            entry = f"node={host},path=0000:0{slot + 1}:00"
            pve.mappings[mapping] = {"description": notes, "map": [entry]}
            config[f"hostpci{slot}"] = f"mapping={mapping},pcie=1"
        pve.vms[vm_id] = Vm(host, config, "running", pool=POOL)
    return pve


def test_an_unchanged_lab_needs_no_more_room_and_changes_nothing(doctor, deployed):
    deployed.hosts["pve1"].datastores["local-lvm"]["avail"] = 0
    deployed.hosts["pve1"].memory_gib = 42
    assert doctor(example_on(deployed)) == (0, [])


@pytest.mark.parametrize(
    ("edit", "status", "expected"),
    [
        ({"nodes__gpu_1__memory": "48Gi"}, "warning", "again, for MiB of memory (36864 to 49152)"),
        ({"nodes__gpu_1__cores": 12}, "warning", "gpu-1 will be shut down"),
        ({"nodes__gpu_2__gpus__pci": ["01:00"], "runs": {}}, "warning", "PCI devices (0000:01"),
        ({"network__dns": "192.0.2.53"}, "warning", "DNS (none to 192.0.2.53)"),
        ({"network__vlan": 7}, "warning", "lose its network for a moment, for VLAN"),
        ({"nodes__gpu_2__address": "192.0.2.99"}, "warning", "replaced by a new VM 100002099"),
        ({"nodes__cp_1__host": "pve2"}, "failed", "set nodes.cp-1.host: pve1"),
        ({"nodes__cp_1__vm_id": 200}, "failed", "vm_id: 100002010"),
        ({"nodes__cp_1__address": "192.0.2.99"}, "failed", "restore that address"),
        ({"storage__size": "400Gi"}, "failed", "set storage.size: 500Gi"),
        ({"nodes__gpu_1__disk": "50Gi"}, "failed", "set nodes.gpu-1.disk: 100Gi"),
        ({"storage__nfs": "nas:/lab"}, "failed", "would be detached, and the VM is protected"),
        (
            {"nodes__gpu_1__address": "192.0.2.99", "nodes__gpu_1__vm_id": 100002011},
            "failed",
            "cannot move from 192.0.2.11",
        ),
    ],
)
def test_an_edit_says_what_it_would_do(doctor, deployed, edit, status, expected):
    code, checks = doctor(example_on(deployed, **edit))
    assert code == (status == "failed")
    assert any(expected in f"{c['message']} {c['fix']}" for c in checks if c["status"] == status)


def test_a_renamed_node_is_not_given_its_old_vm(doctor, deployed):
    lab = example_on(deployed)
    lab["nodes"]["big"] = lab["nodes"].pop("gpu-2")
    assert "it is this lab's gpu-2" in doctor(lab)[1][0]["fix"]


def test_a_disk_attached_by_hand_stops_only_an_edit_of_the_disks(doctor, deployed):
    deployed.vms[100002010].config["scsi5"] = "local-lvm:vm-100002010-disk-9,size=2T"
    assert doctor(example_on(deployed))[0] == 0
    [check] = doctor(example_on(deployed, storage__size="600Gi"))[1]
    assert "would detach scsi5" in check["message"]


def test_a_second_lab_of_the_same_name_finds_nothing_of_its_own(doctor, deployed):
    nodes = {
        "cp-1": {"role": "control-plane", "host": "pve1", "address": "192.0.2.20"},
        "gpu-1": {"host": "pve1", "address": "192.0.2.21"},
    }
    deployed.add_pool("zerolab-lab-192.0.2.20")
    assert doctor(example_on(deployed, nodes=nodes, runs={})) == (0, [])


@pytest.mark.parametrize("how", ["by the release's commands", "as an administrator"])
def test_a_wide_token_is_narrowed_without_ever_losing_the_labs_vms(doctor, deployed, how):
    deployed.grant_as_the_release_did()
    if how == "as an administrator":
        deployed.grants, deployed.granted = {"/": set(EVERYTHING)}, {}
    ours = list(deployed.vms)
    for vm in deployed.vms.values():
        vm.pool = None
    deployed.pools = {"theirs"}
    deployed.vms[300] = Vm("pve1", {"name": "payroll"}, pool="theirs")
    code, [check] = doctor(example_on(deployed))
    assert (code, check["status"]) == (0, "warning")
    assert "another lab that shares this token" in check["fix"]

    for line in check["fix"].splitlines():
        deployed.run_pveum(line)
        assert all(deployed.privileges(f"/vms/{vm_id}") >= CHANGE_VMS for vm_id in ours), line
    assert not deployed.privileges("/vms/300") & CHANGE_VMS
    assert doctor(example_on(deployed)) == (0, [])


def test_a_vm_that_has_left_the_pool_is_put_back(doctor, deployed):
    deployed.vms[100002011].pool = None
    code, [check] = doctor(example_on(deployed))
    assert code == 1
    deployed.run_pveum(check["fix"])
    assert doctor(example_on(deployed)) == (0, [])

"""Each fault is planted in a fake Proxmox that is otherwise right for the four-GPU example."""

import socket
import subprocess

import pytest
from fake_proxmox import TOKEN, Vm, device, gpu
from fake_proxmox.model import CHANGE_VMS, EVERYTHING, GIB
from labs import example_on
from typer.testing import CliRunner

from zerolab import versions
from zerolab.cli.main import app

GPU_1 = 100002011


def store(name, **settings):
    return lambda pve: pve.hosts["pve1"].datastores[name].update(settings)


def host(**settings):
    return lambda pve: vars(pve.hosts["pve2"]).update(settings)


def guest(vm_id=300, status="running", kind="qemu", **config):
    return lambda pve: pve.vms.update({vm_id: Vm("pve1", {"name": "x", **config}, status, kind)})


def hidden_guest(pve):
    guest(GPU_1)(pve)
    pve.grants[f"/vms/{GPU_1}"] = EVERYTHING - {"VM.Audit"}


def mapped_holder(pve):
    pve.mappings["theirs"] = {"map": ["node=pve1,path=0000:02:00.0,id=10de:2204"]}
    guest(hostpci0="mapping=theirs,pcie=1")(pve)


def twin(pve):
    notes = "zerolab node gpu-1 of the lab lab at 198.51.100.10, owner 99. Keep this line."
    guest(GPU_1, name="gpu-1", description=notes)(pve)


NO_IOMMU = [{**entry, "iommugroup": -1} for entry in (*gpu(1), *gpu(2))]
DISK = device("0000:05:00.0", "010802", "144d:a808", 2, "NVMe SSD")
SWITCH = device("0000:c4:00.0", "068000", "10de:1af1", 70, "A100 NVSwitch")
DESKTOP = "13th Gen Intel(R) Core(TM) i9-13900K"
FAULTS = {
    "old": (lambda pve: setattr(pve, "version", "8.3.5"), "version", "8.4 or later"),
    "no host": (lambda pve: pve.hosts.pop("pve2"), "hosts", "did you mean pve1"),
    "no import": (store("local", content="iso"), "storage", "pvesm set local --content iso,import"),
    "no images": (store("local-lvm", content="rootdir"), "storage", "content kind images"),
    "no datastore": (host(datastores={}), "storage", "no datastore local-lvm"),
    "inactive": (store("local-lvm", active=0), "storage", "not active on pve1"),
    "full": (store("local-lvm", avail=639 * GIB), "storage", "640Gi more of local-lvm on pve1"),
    "image gone": (lambda p: p.missing_urls.add(versions.UBUNTU_IMAGE_URL), "image", "404"),
    "no bridge": (host(bridges={"vmbr1": {}}), "bridge", "did you mean vmbr1"),
    "bridge down": (host(bridges={"vmbr0": {"active": 0}}), "bridge", "not active on pve2"),
    "host's address": (host(address="192.0.2.12"), "addresses", "the host pve2 has 192.0.2.12"),
    "vm's address": (guest(net0="bridge=vmbr0", ipconfig0="ip=192.0.2.11/24"), "addresses", "300"),
    "id taken": (guest(GPU_1), "vm-ids", "set nodes.gpu-1.vm_id"),
    "id of a container": (guest(GPU_1, kind="lxc"), "vm-ids", f"VM {GPU_1} (x)"),
    "id of a hidden vm": (hidden_guest, "vm-ids", "the token cannot see"),
    "id of another lab": (twin, "vm-ids", "control plane at 198.51.100.10"),
    "small host": (host(memory_gib=32), "memory", "lower those nodes' memory by 6Gi"),
    "busy host": (guest(memory="98304"), "memory", "96Gi of other guests"),
    "few cores": (host(threads=8), "cores", "set nodes.gpu-2.cores: 8"),
    "no iommu": (host(devices=NO_IOMMU), "iommu", "IOMMU of pve2 is off"),
    "shared group": (host(devices=[*gpu(1), *gpu(2), DISK]), "iommu", "0000:05:00.0 (NVMe SSD)"),
    "desktop cpu": (host(cpu=DESKTOP), "cpu-type", "cpu_type: custom-zerolab-39-bits"),
    "no card": (host(devices=[*gpu(1), *gpu(3)]), "gpus", "0000:03:00 (GA102"),
    "not a gpu": (host(devices=[*gpu(1), {**DISK, "id": "0000:02:00.0"}]), "gpus", "is NVMe SSD"),
    "other card": (host(devices=[*gpu(1), *gpu(2, "2684", "4090")]), "gpus", "model: rtx-4090"),
    "old card": (host(devices=[*gpu(1), *gpu(2, "1b06", "1080 Ti")]), "gpus", "too old"),
    "switches": (host(devices=[*gpu(1), *gpu(2), SWITCH]), "gpus", "nvswitches: ['0000:c4:00']"),
    "held": (guest(hostpci0="01:00.0,pcie=1"), "gpus", "VM 300 (x) on pve1 has 0000:01:00"),
    "held by mapping": (mapped_holder, "gpus", "has 0000:02:00"),
    "held at boot": (guest(status="stopped", onboot=1, hostpci3="0000:02:00"), "gpus", "VM 300"),
    "mapping taken": (
        lambda pve: pve.mappings.update({f"zerolab-{GPU_1}-0000-01-00": {"map": []}}),
        "gpus",
        "is not this lab's",
    ),
}


def words(checks, name, status="failed"):
    chosen = (c for c in checks if (c["name"], c["status"]) == (name, status))
    return "\n".join(f"{check['message']}\n{check['fix']}" for check in chosen)


def test_a_sound_cluster_passes_and_is_only_read(doctor, pve):
    assert doctor(example_on(pve)) == (0, [])
    assert {call.split()[0] for call, *_ in pve.requests} == {"GET"}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_with_its_fix(doctor, pve, fault):
    plant, name, expected = FAULTS[fault]
    plant(pve)
    code, checks = doctor(example_on(pve))
    assert code == 1
    assert expected in words(checks, name)
    assert {check["name"] for check in checks} <= {name, "privileges"}


def test_faults_come_all_at_once(doctor, pve):
    for fault in "no import", "no bridge", "id taken", "few cores", "no iommu", "held":
        FAULTS[fault][0](pve)
    names = {check["name"] for check in doctor(example_on(pve))[1]}
    assert names == {"storage", "bridge", "vm-ids", "cores", "iommu", "gpus"}


@pytest.mark.parametrize(
    ("plant", "name", "expected"),
    [
        (guest(status="stopped", hostpci0="01:00"), "gpus", "cannot start while the lab runs"),
        (host(devices=[*gpu(1), *gpu(2, "2f00", "A new card")]), "gpus", "planned for as rtx-3090"),
        (lambda pve: setattr(pve.hosts["pve1"], "threads", 10), "cores", "11 cores in all"),
        (lambda pve: setattr(pve, "gateway", "192.0.2.254"), "bridge", "vmbr0 has 192.0.2.254"),
        (host(address="198.51.100.3"), "bridge", "vmbr0 is on 198.51.100.0/24"),
    ],
)
def test_what_would_not_fail_the_deploy_is_a_warning(doctor, pve, plant, name, expected):
    plant(pve)
    code, checks = doctor(example_on(pve))
    assert code == 0
    assert expected in words(checks, name, "warning")


def test_a_shared_datastore_must_hold_the_disks_of_all_hosts(doctor, pve):
    for each in pve.hosts.values():
        each.datastores["local-lvm"] |= {"shared": 1, "avail": 700 * GIB}
    assert "740Gi more of local-lvm, which" in words(doctor(example_on(pve))[1], "storage")


def test_two_cards_of_one_iommu_group_may_go_to_one_vm_but_not_be_parted(doctor, pve):
    host(devices=[{**entry, "iommugroup": 1} for entry in (*gpu(1), *gpu(2))])(pve)
    assert doctor(example_on(pve)) == (0, [])
    checks = doctor(example_on(pve, nodes__gpu_2__gpus__pci=["01:00"], runs={}))[1]
    assert "0000:01:00 on pve2 shares" in words(checks, "iommu")


@pytest.mark.parametrize(
    ("cpu", "is_narrow"),
    [
        (DESKTOP, True),
        ("Intel(R) Core(TM) Ultra 9 285K", True),
        ("Intel(R) Xeon(R) E-2288G CPU @ 3.70GHz", True),
        ("Intel(R) Xeon(R) CPU E5-2680 v4 @ 2.40GHz", False),
        ("Intel(R) Xeon(R) Gold 6338 CPU @ 2.00GHz", False),
        ("AMD Ryzen 9 7950X 16-Core Processor", False),
    ],
)
def test_an_intel_desktop_needs_a_cpu_model_with_fewer_address_bits(doctor, pve, cpu, is_narrow):
    host(cpu=cpu)(pve)
    assert doctor(example_on(pve))[0] == is_narrow
    assert doctor(example_on(pve, nodes__gpu_2__cpu_type="host")) == (0, [])
    lab = example_on(pve, nodes__gpu_2__cpu_type="custom-zerolab-39-bits")
    assert "no CPU model custom-zerolab-39-bits" in words(doctor(lab)[1], "cpu-type")
    pve.cpu_models.add("custom-zerolab-39-bits")
    assert doctor(lab) == (0, [])


def test_a_missing_provider_is_named(doctor, pve, monkeypatch, tmp_path):
    monkeypatch.setenv("PULUMI_HOME", str(tmp_path / "empty"))
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    assert "zerolab tools install" in words(doctor(example_on(pve))[1], "plugin", "warning")


def test_one_command_adds_both_content_kinds(doctor, pve):
    store("local", content="iso")(pve)
    fixes = words(doctor(example_on(pve, nodes__cp_1__datastore="local"))[1], "storage")
    assert fixes.count("pvesm set") == fixes.count("--content iso,images,import`") == 2


def test_no_grant_is_asked_for_a_misspelt_datastore(doctor, pve):
    pve.grants["/storage/local-lmv"] = {"Datastore.Audit"}
    [check] = doctor(
        example_on(
            pve, proxmox__datastore="local-lmv", nodes__gpu_2__host="pve1", nodes__gpu_2__gpus=None
        )
    )[1]
    assert check["fix"] == "did you mean local-lvm?"


def test_an_mtu_above_the_bridges_is_refused(doctor, pve):
    assert "use 1500" in words(doctor(example_on(pve, network__mtu=9000))[1], "bridge")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"template": 0}, "no template 9000"),
        ({"scsi0": "", "virtio0": "local-lvm:base-9000-disk-0,size=8G"}, "one disk, on scsi0"),
        ({"scsi0": "local-lvm:base-9000-disk-0,size=64G"}, "set nodes.cp-1.disk: 64Gi"),
        ({}, "name it in nodes.gpu-2.template"),
    ],
)
def test_a_template_must_be_one_that_can_be_cloned(doctor, pve, config, expected):
    usual = {"template": 1, "scsi0": "local-lvm:base-9000-disk-0,size=3584M"}
    guest(9000, "stopped", **usual | config)(pve)
    assert expected in words(doctor(example_on(pve, proxmox__template=9000))[1], "image")


def test_an_unreachable_endpoint_exits_3(doctor, pve):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        endpoint = f"https://127.0.0.1:{unused.getsockname()[1]}"
        code, [check] = doctor(example_on(pve, proxmox__endpoint=endpoint))
    assert (code, check["status"]) == (3, "unknown")


def test_an_offline_host_exits_3_and_the_others_are_still_checked(doctor, pve):
    pve.hosts["pve2"].online = False
    assert doctor(example_on(pve))[0] == 3
    FAULTS["held"][0](pve)
    assert [check["name"] for check in doctor(example_on(pve))[1]] == ["hosts", "gpus"]


def test_proxmoxs_own_certificate_gets_both_ways_out_and_each_works(
    doctor, pve, monkeypatch, tmp_path
):
    monkeypatch.delenv("SSL_CERT_FILE")
    monkeypatch.setenv("ZEROLAB_CACHE", str(tmp_path / "cache"))
    fix = words(doctor(example_on(pve, proxmox__ca_file=None))[1], "certificate")
    assert "proxmox.ca_file" in fix and "proxmox.insecure" in fix
    assert doctor(example_on(pve, proxmox__ca_file=None, proxmox__insecure=True))[0] == 0

    assert "zerolab tools env lab" in words(doctor(example_on(pve))[1], "certificate")
    printed = CliRunner().invoke(app, ["tools", "env", str(tmp_path / "stacks/Pulumi.lab.yaml")])
    script = f'{printed.stdout}\nprintf %s "$SSL_CERT_FILE"'
    monkeypatch.setenv("SSL_CERT_FILE", subprocess.check_output(["sh", "-c", script], text=True))
    assert doctor(example_on(pve)) == (0, [])


def test_a_name_that_the_certificate_lacks_is_told_apart(doctor, pve):
    lab = example_on(pve, proxmox__endpoint=pve.endpoint.replace("127.0.0.1", "localhost"))
    assert "that the certificate lists" in words(doctor(lab)[1], "certificate")


@pytest.mark.parametrize(
    ("token", "code"),
    [("", 2), (TOKEN[-36:], 2), (f"{TOKEN}0", 1), (f" PVEAPIToken={TOKEN}\r\n", 0)],
)
def test_a_bad_token_is_explained_and_never_printed(doctor, pve, monkeypatch, token, code):
    monkeypatch.setenv("PROXMOX_VE_API_TOKEN", token)
    result = doctor(example_on(pve))
    assert result[0] == code
    assert TOKEN[-36:] not in str(result)


@pytest.mark.parametrize("privilege", sorted(EVERYTHING - {"VM.Clone", "Pool.Audit"}))
def test_each_privilege_is_missed(doctor, pve, privilege):
    for granted in pve.grants.values():
        granted.discard(privilege)
    assert privilege in words(doctor(example_on(pve))[1], "privileges").splitlines()[0]


@pytest.mark.parametrize(
    ("version", "agent", "refused"),
    [("9.1.1", "VM.GuestAgent.Audit", "VM.Monitor"), ("8.4.1", "VM.Monitor", "VM.GuestAgent")],
)
def test_the_printed_commands_grant_what_that_version_needs(doctor, pve, version, agent, refused):
    pve.version, pve.grants, pve.pools = version, {}, set()
    fix = words(doctor(example_on(pve))[1], "privileges")
    assert agent in fix and refused not in fix
    pve.run_pveum(fix)
    assert not pve.privileges("/vms/300") & CHANGE_VMS
    assert doctor(example_on(pve)) == (0, [])

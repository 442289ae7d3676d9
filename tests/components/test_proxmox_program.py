"""The program for a Proxmox lab, with the real SDK and the mocks of Pulumi."""

import pulumi
import pytest
from fake_proxmox import Vm
from labs import example_on
from mocked_pulumi import Recorder

from zerolab import versions


def pod_of(declared, kind, name):
    return declared[kind, name]["spec"]["template"]["spec"]


def test_a_gpu_vm_is_set_up_for_passthrough(declare, pve):
    vm = declare(example_on(pve))["VmLegacy", "gpu-1"]
    assert (vm["machine"], vm["bios"], vm["cpu"]["type"]) == ("q35", "ovmf", "host")
    assert vm["memory"] == {"dedicated": 36 * 1024, "floating": 0}
    assert vm["efiDisk"]["preEnrolledKeys"] is False
    assert "kvmArguments" not in vm  # which only root may set, and which could force peer access


def test_gpus_go_by_mappings_filled_from_the_hosts_list(declare, pve):
    pve.hosts["pve1"].devices[4] |= {"iommugroup": 41, "mdev": 1}
    pve.hosts["pve1"].devices[5]["iommugroup"] = 41
    declared = declare(example_on(pve))
    mapping = declared["Pci", "gpu-1-0000-02-00"]
    entry = {"node": "pve1", "path": "0000:02:00", "id": "10de:2204", "subsystemId": "1458:403b"}
    assert (mapping["maps"], mapping["mediatedDevices"]) == ([{**entry, "iommuGroup": 41}], True)
    slot = {"device": "hostpci1", "mapping": mapping["name"], "pcie": True, "rombar": True}
    assert declared["VmLegacy", "gpu-1"]["hostpcis"][1] == slot


def test_every_vm_has_no_snippet_an_empty_drive_a_serial_port_and_no_wait(declare, pve):
    for vm in declare(example_on(pve)).of("VmLegacy").values():
        assert not [key for key in vm["initialization"] if key.endswith("FileId")]
        assert (vm["cdrom"]["fileId"], vm["bootOrders"]) == ("none", ["scsi0"])
        assert vm["initialization"]["interface"].startswith("scsi")
        assert vm["serialDevices"] == [{"device": "socket"}]
        assert vm["agent"] == {"enabled": True, "waitForIp": {"disabled": True}}


def test_the_image_is_dated_checked_and_only_for_new_vms(declare, pve):
    declared = declare(example_on(pve))
    image = declared["File", "image-pve1"]
    assert "/release-2026" in image["url"]
    assert (image["checksum"], image["overwrite"]) == (versions.UBUNTU_IMAGE_SHA256, False)
    assert image["fileName"] != declared["File", "image-pve2"]["fileName"]
    assert set(declared.options["VmLegacy", "cp-1"].ignore_changes) == {
        *("disks[0].speed", "disks[1].speed", "disks[0].importFrom", "clone", "kvmArguments"),
        "poolId",
    }


def test_vms_are_made_one_at_a_time_and_the_protected_one_first(declare, pve):
    nas = {"role": "storage", "host": "pve2", "address": "192.0.2.20"}
    declared = declare(example_on(pve, nodes__nas=nas))
    assert declared.waits_for("VmClaim", "nas-claim") == ["image-pve2"]
    for before, name in ("nas", "cp-1"), ("cp-1", "gpu-1"), ("gpu-1", "gpu-2"):
        assert f"{before}-seal" in declared.waits_for("VmClaim", f"{name}-claim")
        assert f"{name}-claim" in declared.waits_for("VmLegacy", name)
    protected = {name: vm["protection"] for name, vm in declared.of("VmLegacy").items()}
    assert protected == {"nas": True, "cp-1": False, "gpu-1": False, "gpu-2": False}
    assert declared.options["VmLegacy", "nas"].protect


def test_drivers_roll_out_node_by_node_in_the_flavour_of_the_card(declare, pve):
    for entry in pve.hosts["pve2"].devices:
        entry["device"] = entry["device"].replace("2204", "1db6")
    declared = declare(example_on(pve, nodes__gpu_2__gpus__model="v100-32gb", runs={}))
    assert "cluster-nvidia-gpu-1" in declared.waits_for("NodeStep", "cluster-nvidia-gpu-2")
    steps = declared.of("NodeStep")
    assert [steps[f"cluster-nvidia-gpu-{n}"]["values"]["FLAVOUR"] for n in (1, 2)] == ["-open", ""]
    assert "cluster-nvidia-cp-1" not in steps


@pytest.mark.parametrize("name", ["nvidia-device-plugin", "dcgm-exporter"])
def test_gpu_daemons_run_on_gpu_nodes_only_and_under_nvidias_runtime(declare, pve, name):
    pod = pod_of(declare(example_on(pve)), "DaemonSet", name)
    assert (pod["runtimeClassName"], pod["nodeSelector"]) == ("nvidia", {"zerolab.io/gpu": "true"})


def test_campus_settings_reach_vms_nodes_and_pods(declare, pve):
    pve.hosts["pve1"].bridges["vmbr0"]["mtu"] = pve.hosts["pve2"].bridges["vmbr0"]["mtu"] = "9000"
    lab = example_on(pve)
    lab["network"] |= {"vlan": 40, "mtu": 9000, "dns": "192.0.2.53, 192.0.2.54", "ntp": "ntp.a"}
    lab["network"] |= {"proxy": "proxy.a:3128", "ca_file": str(pve.ca_file)}
    lab["network"] |= {"pod_cidr": "172.28.0.0/16", "service_cidr": "172.29.0.0/20"}
    declared = declare(lab)
    vm, steps = declared["VmLegacy", "gpu-1"], declared.of("NodeStep")
    card = {"model": "virtio", "bridge": "vmbr0", "vlanId": 40, "mtu": 9000}
    assert vm["networkDevices"] == [card]
    assert vm["initialization"]["dns"] == {"servers": ["192.0.2.53", "192.0.2.54"]}
    direct = steps["machines_network-gpu-1"]["values"]["DIRECT"]
    assert {"192.0.2.0/24", "172.28.0.0/16", "172.29.0.0/20", ".svc"} < set(direct.split(","))
    assert '"serviceSubnet": "172.29.0.0/20"' in steps["cluster-init"]["values"]["CONFIG"]
    assert "172.28.0.0/16" in declared["ConfigMap", "flannel"]["data"]["net-conf.json"]
    [installer] = pod_of(declared, "DaemonSet", "zerolab-node")["initContainers"]
    variables = {entry["name"]: entry["value"] for entry in installer["env"]}
    assert (variables["HTTPS_PROXY"], variables["NO_PROXY"]) == ("http://proxy.a:3128", direct)
    assert variables["PRIVATE_CA"] == pve.ca_file.read_text()


def test_adding_a_node_changes_no_input_of_another(declare, pve, tmp_path):
    lab = example_on(pve, network__proxy="proxy.a:3128")
    before = declare(lab)
    lab["nodes"]["a-new"] = {"host": "pve1", "address": "192.0.2.13"}
    after = Recorder().run(tmp_path, lab)

    def acted_on(inputs):
        """Whom a step would drain is no reason to run it."""
        return {key: value for key, value in inputs.items() if key not in ("drain", "scope")}

    changed = {key[1] for key, inputs in before.items() if acted_on(after[key]) != acted_on(inputs)}
    firewalls = {f"machines_firewall-{name}" for name in ("cp-1", "gpu-1", "gpu-2")}
    # Its size, and the rules that refuse larger jobs.
    queue = {"zerolab", "zerolab-queue", "zerolab-queue-plain"}
    assert changed == {
        "cluster-resume",
        "storage-export",
        "ai-training-quota",
        "lab-limits",
        *queue,
        *firewalls,
    }


def test_what_the_doctor_finds_stops_the_preview_before_any_resource(declare, recorder, pve):
    pve.vms[100002011] = Vm("pve2", {"name": "payroll"})
    pve.hosts["pve1"].datastores["local"]["content"] = "iso"
    with pytest.raises(pulumi.RunError, match=r"(?s)2 problems.*pvesm set local.*payroll"):
        declare(example_on(pve))
    assert [kind for kind, _ in recorder if kind != "Stack"] == []


def test_a_scratch_disk_reaches_pods_as_a_claim(declare, pve):
    declared = declare(example_on(pve, nodes__gpu_1__scratch="50Gi"))
    volume = declared["PersistentVolumeClaim", "scratch"]["spec"]["volumeName"]
    path = declared["PersistentVolume", volume]["spec"]["hostPath"]["path"]
    assert path in [step["values"].get("FOLDER") for step in declared.of("NodeStep").values()]

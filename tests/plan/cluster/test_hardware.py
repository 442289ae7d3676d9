"""VMs, the network and NVIDIA's software in the plan."""

import re

import pytest
from fake_proxmox.server import make_certificates
from labs import ROOT, edited, example, plan_of, problems_of

from zerolab import versions
from zerolab.lab.stack import find_stack
from zerolab.plan.cluster.runtime import ENVIRONMENT_LOCK
from zerolab.plan.load import load_plan


@pytest.mark.parametrize(("name", "gpus"), [("one-host", 2), ("four-gpus", 4), ("eight-a100s", 8)])
def test_the_example_stacks_can_be_deployed(name, gpus):
    plan = load_plan(find_stack(str(ROOT / f"stacks/Pulumi.{name}.yaml")))
    assert (plan.quota.gpus, plan.findings.blockers) == (gpus, [])


def test_a_vm_gets_its_id_from_its_address_and_the_disks_that_it_needs(tmp_path):
    changes = {"nodes.gpu-2.scratch": "1.5Ti", "proxmox.scratch_datastore": "nvme"}
    vms = plan_of(tmp_path, edited(example(), changes)).vms
    assert [vm.vm_id for vm in vms.values()] == [100002010, 100002011, 100002012]
    assert {name: [(d.datastore, d.size_gib) for d in vm.disks] for name, vm in vms.items()} == {
        "cp-1": [("local-lvm", 40), ("local-lvm", 500)],
        "gpu-1": [("local-lvm", 100)],
        "gpu-2": [("local-lvm", 100), ("nvme", 1536)],
    }


@pytest.mark.parametrize(
    ("changes", "path", "words"),
    [
        ({"network.pod_cidr": "192.0.0.0/16"}, "network.pod_cidr", "overlaps network.cidr"),
        ({"network.service_cidr": "10.244.8.0/24"}, "network.service_cidr", "network.pod_cidr"),
        ({"network.pod_cidr": "172.28.0.0/23"}, "network.pod_cidr", "use a /8 to a /22"),
        ({"network.service_cidr": "172.29.0.0/28"}, "network.service_cidr", "/12 to a /24"),
        ({"network.dns": "10.96.0.53"}, "network.dns", "set network.service_cidr: 172.29.0.0/16"),
        ({"network.proxy": "10.244.0.9:3128"}, "network.proxy", "set network.pod_cidr"),
        ({"network.proxy": "http://me:hunter2@a"}, "network.proxy", "a password"),
        ({"network.proxy": 'http://a"$(b)'}, "network.proxy", "not an HTTP proxy"),
        ({"network.jump_host": "-oProxyCommand=a"}, "network.jump_host", "not an SSH host"),
        ({"network.no_proxy": ".example.org"}, "network.no_proxy", "no network.proxy"),
        ({"network.dns": "1.1.1.1 1.0.0.1 9.9.9.9 8.8.8.8"}, "network.dns", "keep 3"),
        ({"network.vlan": 4095}, "network.vlan", "at most 4094"),
        ({"network.ca_file": "absent.pem"}, "network.ca_file", "No such file"),
        ({"network.ca_file": "stacks/lab.lock.json"}, "network.ca_file", "no readable PEM"),
        ({"nodes.gpu-2.address": "192.0.2.255"}, "nodes.gpu-2.address", "last address"),
        ({"nodes.gpu-2.address": "192.0.2.1"}, "nodes.gpu-2.address", "network.gateway"),
        ({"nodes.gpu-2.vm_id": 100002011}, "nodes.gpu-2.vm_id", "taken by nodes.gpu-1"),
        ({"nodes.gpu-1.vm_id": 200, "nodes.gpu-2.vm_id": 200}, "nodes.gpu-2.vm_id", "VM id 200"),
        ({"nodes.gpu-2.gpus.nvswitches": "01:00"}, "nodes.gpu-2.gpus.nvswitches", "taken by"),
        ({"nodes.gpu-2.host": "../access"}, "nodes.gpu-2.host", "a name in Proxmox"),
        ({"nodes.gpu-2.disk": "10Gi"}, "nodes.gpu-2.disk", "at least 30Gi"),
        ({"nodes.cp-1.scratch": "1Ti"}, "nodes.cp-1.scratch", "no training"),
        ({"proxmox.endpoint": "http://pve:8006"}, "proxmox.endpoint", "HTTPS"),
        ({"proxmox.image": {"url": "https://a/b"}}, "proxmox.image.sha256", "is missing"),
        ({"nvidia.driver": 570}, "nvidia.driver", "too old for CUDA 13"),
        ({"nvidia.driver": 580.1}, "nvidia.driver", "in quotes"),
        ({"proxmox": None, "ssh": {}, "network.vlan": 7}, "network.vlan", "no effect"),
        ({"proxmox": None, "ssh": {}, "network": {"proxy": "a"}}, "network.cidr", "with a proxy"),
    ],
)
def test_what_cannot_be_deployed_is_refused(tmp_path, changes, path, words):
    [problem] = problems_of(tmp_path, edited(example(), changes))
    assert problem.path == path
    assert words in str(problem)
    assert "hunter2" not in str(problem)


def test_one_card_cannot_go_to_two_vms(tmp_path):
    problems = problems_of(tmp_path, edited(example(), {"nodes.gpu-2.host": "pve1"}))
    assert "0000:01:00 on pve1 is taken by nodes.gpu-1.gpus.pci" in problems[0].message


@pytest.mark.parametrize(
    "endpoint",
    ["pve:8006", "https://pve:8006/", "https://pve:8006/api2/json/", "https://pve:8006/#v1:0:18:4"],
)
def test_the_endpoint_may_be_written_as_it_is_copied(tmp_path, endpoint):
    lab = edited(example(), {"proxmox.endpoint": endpoint})
    assert plan_of(tmp_path, lab).lab.proxmox.endpoint == "https://pve:8006"


def test_only_the_certificate_is_taken_from_its_file(tmp_path):
    make_certificates(tmp_path)
    clean, key = (tmp_path / "ca.pem").read_text(), (tmp_path / "ca.key").read_text()
    untidy = f"subject=Universität\n{clean}\n{key}".replace("\n", " \r\n")
    (tmp_path / "both.pem").write_bytes(untidy.encode("utf-8-sig"))
    plan = plan_of(tmp_path, edited(example(), {"network.ca_file": "both.pem"}))
    assert plan.network.private_ca == clean


def test_cards_that_cuda_13_dropped_stop_the_deploy(tmp_path):
    plan = plan_of(tmp_path, edited(example(), {"nodes.gpu-2.gpus.model": "v100-32gb"}))
    assert [blocker.path for blocker in plan.findings.blockers] == ["nodes.gpu-2.gpus.model"]


def test_the_driver_the_image_and_torch_agree_on_cuda():
    major, minor = re.search(r"cuda-toolkit==(\d+)\.(\d+)", ENVIRONMENT_LOCK.read_text()).groups()
    assert versions.RAY_IMAGE.endswith(f"-cu{major}{minor}")
    assert int(versions.NVIDIA_DRIVER) >= {"13": 580}[major]


def test_a_card_may_be_given_as_nvidia_smi_prints_it(tmp_path):
    name = "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"
    gpus = {"model": name, "pci": "00000000:0A:00.0, 00000000:0B:00.0"}
    node = plan_of(tmp_path, edited(example(), {"nodes.gpu-1.gpus": gpus})).nodes["gpu-1"]
    assert (node.card.name, node.pci) == ("rtx-pro-6000", ("0000:0a:00", "0000:0b:00"))

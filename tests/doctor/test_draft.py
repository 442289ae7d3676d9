"""zerolab init --from-proxmox"""

import pytest
import yaml
from fake_proxmox import Host, Vm, device, gpu
from fake_proxmox.model import GIB
from typer.testing import CliRunner

from zerolab.cli.main import app


@pytest.fixture
def init(pve, tmp_path):
    def run(*options, code=0):
        arguments = ["init", str(tmp_path / "new"), "--from-proxmox", f"{pve.endpoint}/#v1:0:18"]
        result = CliRunner().invoke(app, [*arguments, "--ca-file", str(pve.ca_file), *options])
        assert result.exit_code == code, result.output
        if code:
            assert not (tmp_path / "new").exists()
            return result.output
        file = tmp_path / "new/stacks/Pulumi.lab.yaml"
        pve.run_pveum(CliRunner().invoke(app, ["doctor", str(file)]).stdout)
        checked = CliRunner().invoke(app, ["doctor", str(file)])
        assert checked.exit_code == 0, checked.output
        return yaml.safe_load(file.read_text())["config"]["zerolab:lab"], result.output

    return run


def test_the_first_lab_has_every_gpu_and_passes_the_doctor(init):
    lab, _ = init("--first-address", "192.0.2.2")
    gpus = {"model": "rtx-3090", "pci": ["0000:01:00", "0000:02:00"]}
    assert lab["nodes"] == {
        "cp-1": {"role": "control-plane", "host": "pve1", "address": "192.0.2.4"},
        "gpu-1": {"host": "pve1", "gpus": gpus, "address": "192.0.2.5"},
        "gpu-2": {"host": "pve2", "gpus": gpus, "address": "192.0.2.6"},
    }


def test_it_fits_a_small_host_and_says_what_it_left_out(init, pve):
    cards = [*gpu(1), *gpu(2), *gpu(3), *gpu(4, "1db6", "V100"), *gpu(5, "2f00", "a\nb: c")]
    pve.hosts = {"pve1": Host("192.0.2.2", cards, threads=8, memory_gib=32)}
    pve.hosts["pve9"] = Host("192.0.2.9", online=False)
    pve.hosts["pve1"].datastores["local-lvm"]["avail"] = 350 * GIB
    pve.vms[100] = Vm("pve1", {"name": "games", "hostpci0": "03:00"})
    lab, printed = init()
    assert (lab["nodes"]["gpu-1"]["cores"], lab["nodes"]["gpu-1"]["memory"]) == (8, "24Gi")
    assert lab["storage"] == {"size": "175Gi"}
    for words in "pve9 is offline", "(games) on pve1 has it", "too old", "not in zerolab's table":
        assert words in printed


def test_a_token_that_only_reads_is_enough_and_the_doctor_asks_for_the_rest(init, pve):
    pve.grants = {"/": {f"{kind}.Audit" for kind in ("Sys", "VM", "SDN", "Datastore", "Mapping")}}
    assert len(init()[0]["nodes"]) == 3


def test_hosts_with_unlike_datastores_each_use_their_own(init, pve):
    stores = pve.hosts["pve2"].datastores
    stores["local-zfs"] = stores.pop("local-lvm")
    assert [node.get("datastore") for node in init()[0]["nodes"].values()] == [
        *(None, None, "local-zfs")
    ]


def test_an_hgx_board_comes_with_its_switches(init, pve):
    switch = device("0000:c4:00.0", "068000", "10de:1af1", 70, "NVSwitch")
    pve.hosts = {"pve1": Host("192.0.2.2", [*gpu(1, "20b2", "A100"), switch])}
    assert init()[0]["nodes"]["gpu-1"]["gpus"]["nvswitches"] == ["0000:c4:00"]


def test_hosts_in_the_usual_range_of_services_get_another_one(init, pve):
    pve.gateway, pve.hosts = "10.100.0.1", {"pve1": Host("10.100.0.2", [])}
    assert init()[0]["network"]["service_cidr"] == "172.29.0.0/16"


def test_nothing_is_written_when_it_cannot_be_drafted(init, pve):
    assert "too few free addresses" in init("--first-address", "192.0.2.254", code=2)
    assert "is outside 192.0.2.0/24" in init("--first-address", "198.51.100.9", code=2)
    pve.grants = {}
    assert "PVEAuditor" in init(code=1)

"""The fake accepts nothing that Proxmox's published schema does not."""

import json
import re

import httpx
import pytest
from fake_proxmox import TOKEN, Vm
from fake_proxmox.accepted import CALLS
from fake_proxmox.model import POOL, ApiError
from fake_proxmox.vms import power
from labs import ROOT

SCHEMA = ROOT.parent / "shared/data/proxmox-api/apidata.js"


def calls(nodes):
    for node in nodes:
        for method, call in node.get("info", {}).items():
            yield f"{method} {node['path']}", call["parameters"].get("properties", {})
        yield from calls(node.get("children", []))


@pytest.mark.skipif(not SCHEMA.exists(), reason="needs api-viewer/apidata.js of pve-docs")
def test_every_call_parameter_and_choice_is_in_the_published_schema():
    text = SCHEMA.read_text()
    real = dict(calls(json.JSONDecoder().raw_decode(text[text.index("[") :])[0]))
    for call, parameters in CALLS.items():
        assert parameters.keys() <= real[call].keys(), call
        for name, rule in parameters.items():
            schema = real[call][name]
            pairs = [(rule, schema)]
            if isinstance(rule, dict):
                known = isinstance(schema["format"], dict)
                pairs = [(rule[key], schema["format"][key]) for key in rule if known]
            for pattern, field in pairs:
                if "enum" in field and re.fullmatch(r"[\w|-]+", pattern):
                    assert set(pattern.split("|")) <= set(field["enum"]), (call, name)


@pytest.mark.parametrize(
    ("form", "status"),
    [({"colour": "red"}, 400), ({"virtio0": "a:1,ssd=1"}, 400), ({"hostpci0": "01:00"}, 500)],
)
def test_the_fake_refuses_what_proxmox_would(pve, form, status):
    url, header = f"{pve.endpoint}/api2/json/nodes/pve1/qemu", f"PVEAPIToken={TOKEN}"
    form = {"pool": POOL, **form}
    response = httpx.post(
        url, data={"vmid": 200, **form}, headers={"Authorization": header}, verify=False
    )
    assert (response.status_code, pve.vms) == (status, {})


def test_the_fake_starts_a_vm_only_if_its_mapping_is_right(pve):
    entry = "node=pve1,path=0000:01:00,id=10de:2204,subsystem-id=1458:403b"
    pve.vms[200] = Vm("pve1", {"machine": "q35", "hostpci0": "mapping=a,pcie=1"})
    pve.mappings["a"] = {"map": [entry]}
    with pytest.raises(ApiError, match="iommugroup"):
        power(pve, 200, "start")
    pve.mappings["a"] = {"map": [f"{entry},iommugroup=1"]}
    power(pve, 200, "start")
    assert pve.vms[200].held == ["0000:01:00.0"]

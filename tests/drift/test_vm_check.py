"""One VM on the fake Proxmox. tests/proxmox has the changes that the provider must repair."""

from dataclasses import asdict
from urllib.parse import quote

import pytest
from fake_proxmox import TOKEN, Vm
from fake_proxmox.model import EVERYTHING
from fake_proxmox.shell import run_as_root
from fake_proxmox.vms import power
from labs import example_on, plan_of

from zerolab.components.machines.vm_settings import stored_settings
from zerolab.doctor.survey import Survey
from zerolab.drift.report import Report
from zerolab.drift.vms import VmCheck
from zerolab.errors import UnreachableError
from zerolab.proxmox import ProxmoxApi

ID = 100002010
# As the provider leaves the example's control plane.
CONFIG = {
    "name": "cp-1",
    "description": "ours",
    "cores": 2,
    "sockets": 1,
    "memory": "4096",
    "machine": "q35",
    "bios": "ovmf",
    "cpu": "host",
    "scsihw": "virtio-scsi-single",
    "onboot": 1,
    "protection": 1,
    "balloon": 0,
    "boot": "order=scsi0",
    "serial0": "socket",
    "agent": "enabled=1,fstrim_cloned_disks=0,type=virtio",
    "net0": "virtio=BC:24:11:00:00:01,bridge=vmbr0,firewall=0",
    "ipconfig0": "gw=192.0.2.1,ip=192.0.2.10/24",
    "efidisk0": f"local-lvm:vm-{ID}-disk-0,efitype=4m,pre-enrolled-keys=0,size=4M",
    "ide0": "none,media=cdrom",
    "scsi0": f"local-lvm:vm-{ID}-disk-1,size=40G",
    "scsi1": f"local-lvm:vm-{ID}-cloudinit,media=cdrom",
    "virtio0": f"local-lvm:vm-{ID}-disk-2,size=500G",
}


@pytest.fixture
def check(pve, tmp_path):
    plan = plan_of(tmp_path, example_on(pve))
    vm = plan.vms["cp-1"]
    declared = {"vm_id": ID, "host": "pve1", "notes": "ours", "mappings": {}}
    declared["settings"] = stored_settings(plan.lab, vm)
    declared["disks"] = {disk.interface: asdict(disk) for disk in vm.disks}
    pve.vms[ID] = Vm("pve1", dict(CONFIG))
    power(pve, ID, "start")

    def run():
        api = ProxmoxApi(pve.endpoint, TOKEN, pve.ca_file.read_text())
        VmCheck(Survey(api), "lab", "cp-1", declared).run(True, report := Report())
        return report

    return run


@pytest.mark.parametrize(
    ("config", "host", "found"),
    [
        ({}, "pve2", ("host", "pve1", "pve2")),
        ({"scsi0": "ceph:vm-1-disk-1,size=40G"}, "pve1", ("scsi0.datastore", "local-lvm", "ceph")),
        ({"usb0": "host=1-2"}, "pve1", ("usb0", None, "host=1-2")),
        ({"cipassword": "**********"}, "pve1", ("cipassword", None, "(hidden)")),
        ({"hookscript": "local:snippets/a"}, "pve1", ("hookscript", None, "local:snippets/a")),
        ({"cores": 8}, "pve1", ("cores at the next boot", "2", "8")),
        ({"hostpci0": "01:00"}, "pve1", ("hostpci0 at the next boot", None, "01:00")),
    ],
)
def test_a_change_is_reported_and_its_commands_undo_it(pve, check, config, host, found):
    assert check() == Report()
    pve.vms[ID].host = host
    pve.vms[ID].config |= config
    report = check()
    assert [(c.field, c.expected, c.actual) for c in report.changes] == [found]
    commands = report.commands
    if commands[-1].where not in pve.hosts:
        assert "/readyz" in commands.pop().command and commands[-1].command.startswith("qm start")
    for command in commands:
        run_as_root(pve, command.where, command.command)
    assert check() == Report()


def test_a_permission_on_the_vm_is_reported_and_taken_away(pve, check):
    other = {"path": "/vms/100", "roleid": "PVEVMUser", "type": "user", "ugid": "eve@pve"}
    pve.others_rights += [other, {**other, "path": f"/vms/{ID}"}]
    [change] = check().changes
    assert (change.field, change.actual) == ("permission of eve@pve", "PVEVMUser")
    run_as_root(pve, "pve1", change.commands[0].command)
    assert (check(), pve.others_rights) == (Report(), [other])


def test_a_key_that_cloud_init_would_add_is_reported(pve, check):
    keys = quote("ssh-ed25519 AAAA zerolab-generated\nssh-ed25519 BBBB eve@home\n")
    pve.vms[ID].config["sshkeys"] = pve.vms[ID].booted["sshkeys"] = keys
    assert [(c.field, c.actual) for c in check().changes] == [
        ("sshkeys", "ssh-ed25519 BBBB eve@home")
    ]


def test_a_setting_that_was_put_back_and_waits_for_a_reboot_is_still_drift(pve, check):
    pve.vms[ID].booted["memory"] = "2048"
    [change] = check().changes
    assert (change.field, change.expected, change.actual) == ("memory", "4096", "2048")
    assert (change.commands[0].command, "rebooted" in change.caution) == (f"qm reboot {ID}", True)


def test_a_stranger_with_our_id_is_given_no_command(pve, check):
    pve.vms[ID].config = {"name": "mail"}
    [change] = check().changes
    assert (change.field, change.commands, "another guest" in change.caution) == (
        "exists",
        (),
        True,
    )


def test_a_deleted_vm_with_data_calls_for_a_backup(pve, check):
    del pve.vms[ID]
    assert "restore cp-1 from a backup" in check().changes[0].caution


def test_what_cannot_be_seen_is_not_taken_for_deleted(pve, check):
    pve.hosts["pve1"].online = False
    with pytest.raises(UnreachableError, match="pve1 is offline"):
        check()
    pve.grants = {"/": EVERYTHING - {"VM.Audit"}}
    with pytest.raises(UnreachableError, match=f"lacks VM.Audit on /vms/{ID}"):
        check()

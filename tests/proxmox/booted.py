"""A whole lab on the fake Proxmox, whose VMs are sandbox machines with real cloud-init.

Pulumi runs outside their network, and reaches them through the machine `gate` as a jump host.
"""

import contextlib
import shlex
import shutil
import tempfile
from pathlib import Path

import yaml
from fake_proxmox import Cluster, serving
from labs import example_on, write_rows, write_tiny_model
from proxmox.guests import SandboxGuests
from proxmox.provider import ProxmoxProject
from reference import SETTINGS

from zerolab import versions

CP, GPU_1, GPU_2 = 300000020, 300000021, 300000022
ADDRESSES = {"cp-1": 20, "gpu-1": 21, "gpu-2": 22, "extra": 23}
SHARED = "/srv/zerolab/shared"


class Lab(ProxmoxProject):
    key = None

    def on(self, machine, *command, **options):
        login = ("ssh", "-J", "gate", "-i", self.key, f"ops@10.200.0.{ADDRESSES[machine]}")
        return self.run(*login, shlex.join(["sudo", *command]), **options)

    def sh(self, machine, script):
        return self.on(machine, "sh", "-c", script).stdout.strip()

    def up(self, *options):
        """What happened to the machines during it."""
        self.pve.guests.events.clear()
        self.said("up", "--yes", *options)
        return self.pve.guests.events

    def gpus(self):
        nodes = self.objects("nodes")
        return {
            n["metadata"]["name"]: int(n["status"]["allocatable"].get("nvidia.com/gpu", 0))
            for n in nodes
        }


def _start_gate(lab):
    gate = {"role": "control-plane", "training": True}
    stack = {"config": {"zerolab:lab": {"sandbox": {}, "nodes": {"gate": gate}}}}
    lab.stack_file("gate").write_text(yaml.safe_dump(stack))
    port = lab.report("sandbox", "up", "gate")["machines"]["gate"]["ssh_port"]
    folder = lab.folder / ".zerolab/sandbox/gate"
    # OpenSSH does not look in $HOME, so its settings come through a wrapper.
    (lab.own_programs / "config").write_text(
        f"Host gate\n  HostName 127.0.0.1\n  Port {port}\n  User ops\n"
        f"  IdentityFile {folder}/id_ed25519\n"
        "Host *\n  StrictHostKeyChecking no\n  UserKnownHostsFile /dev/null\n  LogLevel ERROR\n"
    )
    wrapper = f'#!/bin/sh\nexec {shutil.which("ssh")} -F {lab.own_programs}/config "$@"\n'
    (lab.own_programs / "ssh").write_text(wrapper)
    (lab.own_programs / "ssh").chmod(0o755)
    lab.env["XDG_RUNTIME_DIR"] = str(lab.own_programs)
    return folder


def _lab_file(pve):
    lab = example_on(pve, quota={"gpus": 0}, storage={"size": "2Gi"})
    lab["kubernetes"] = versions.SANDBOX_KUBERNETES  # which the stand-in image has
    lab["network"] = {
        "cidr": "10.200.0.0/24",
        "gateway": "10.200.0.1",
        "jump_host": "gate",
        "proxy": "10.200.0.1:3128",  # where nothing listens
        "ca_file": str(pve.ca_file),
        "ntp": "10.200.0.1",
        "pod_cidr": "172.28.0.0/16",
        "service_cidr": "172.29.0.0/20",
    }
    for name, node in lab["nodes"].items():
        node.update(address=f"10.200.0.{ADDRESSES[name]}", cores=2, disk="30Gi")
        node.update(memory="13Gi" if "gpus" in node else "4Gi")
    lab["nodes"]["gpu-1"]["scratch"] = "1Gi"
    lab["runs"] = {"tiny": {"model": "./tiny", "data": "rows.jsonl", "workers": 2, **SETTINGS}}
    return lab


@contextlib.contextmanager
def deployed_lab():
    work = Path(tempfile.mkdtemp(prefix="zerolab-test-"))
    with serving(Cluster(), work) as pve:
        project = Lab(work / "project", pve)
        try:
            pve.guests = SandboxGuests(_start_gate(project))
            write_tiny_model(project.folder / "tiny")
            write_rows(project.folder / "rows.jsonl")
            project.add_stack("local", _lab_file(pve))
            project.up()
            project.key = work / "key"
            project.key.touch(0o600)
            printed = project.pulumi("stack", "output", "ssh_key", "--show-secrets", secret=True)
            project.key.write_text(printed.stdout)
            yield project
        finally:
            project.zerolab("sandbox", "down", "gate", "--delete")
            pve.guests.release_disks()
            shutil.rmtree(work)

"""Starting a VM of the fake Proxmox boots a sandbox machine. As a program, builds their image."""

import hashlib
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

from fake_proxmox.accepted import split
from fake_proxmox.model import Guests
from fake_proxmox.vms import size_mib
from gpu_kit import gpu_kit

from zerolab.cache import cached, fingerprint
from zerolab.lab.sandbox_hosts import SandboxHost
from zerolab.sandbox import cgroups
from zerolab.sandbox.layout import Layout
from zerolab.sandbox.template import build_template
from zerolab.tools.process import run

_RUN = """
import pathlib, sys
from zerolab.sandbox.layout import Layout
from zerolab.sandbox.supervisor import run_machine
run_machine(pathlib.Path(sys.argv[1]), Layout.model_validate_json(sys.argv[2]), sys.argv[3])
"""
_POWER_OFF = signal.SIGRTMIN + 4


def cloud_image():
    script, root, kit = Path(__file__).with_name("build-image.sh"), build_template().root, gpu_kit()
    unshare = ("unshare", "--mount", "--pid", "--kill-child")
    name = f"cloud-image-{fingerprint(script.read_bytes(), kit)}"
    return cached(name, lambda folder: run(*unshare, "bash", script, root, kit, folder))


def _first_process(group, depth):
    """Process 1 of a pid namespace that many levels below ours."""
    for pid in cgroups.processes(group):
        try:
            lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        except OSError:
            continue
        pids = next(line for line in lines if line.startswith("NSpid")).split()[1:]
        if pids[depth:] == ["1"]:
            return pid
    return None


class SandboxGuests(Guests):
    """On the network of the running sandbox in `folder`."""

    def __init__(self, folder):
        self.folder = folder
        self.image = cloud_image()
        self.names, self.addresses, self.processes, self.loops = {}, {}, {}, {}
        self.events = []
        self.dead_cards = 0

    def _disk(self, vm_id):
        return self.folder / "machines" / self.names[vm_id]

    def _groups(self, vm_id):
        return [g / f"machine-{self.names[vm_id]}" for g in Layout.read(self.folder).cgroups]

    def _systemd(self, vm_id):
        return _first_process(self._groups(vm_id)[-1], 2)

    def start(self, vm_id, vm):
        name = self.names[vm_id] = vm.config["name"]
        address = self.addresses[vm_id] = split(vm.config["ipconfig0"])["ip"].partition("/")[0]
        self.events.append(("start", name))
        self._seed(vm_id, vm.config)
        self.disks_changed(vm_id, vm)
        (self._disk(vm_id) / "dev/stand-in-gpus").write_text(str(len(vm.held) - self.dead_cards))
        layout = Layout.read(self.folder)
        layout.hosts[name] = SandboxHost(address=address, ssh_port=0, api_port=0)
        layout.template.root = self.image
        supervisor = _first_process(layout.cgroups[-1], 1)
        enter = ("nsenter", "--target", str(supervisor), "--net", "--mount", "--pid")
        with (self._disk(vm_id) / "boot.log").open("a") as log:
            self.processes[vm_id] = subprocess.Popen(
                [*enter, sys.executable, "-c", _RUN, self.folder, layout.model_dump_json(), name],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _seed(self, vm_id, config):
        """What Proxmox puts on the cloud-init drive. Any change to it makes a new instance."""
        user_data = "#cloud-config\n" + json.dumps(
            {
                "hostname": config["name"],
                "manage_etc_hosts": True,
                "user": config["ciuser"],
                "ssh_authorized_keys": unquote(config["sshkeys"]).strip().splitlines(),
                "users": ["default"],
            }
        )
        network = f"{config['ipconfig0']} {config.get('nameserver')}"
        instance = hashlib.sha1((user_data + network).encode()).hexdigest()
        seed = self._disk(vm_id) / "upper/var/lib/cloud/seed/nocloud"
        seed.mkdir(parents=True, exist_ok=True)
        (seed / "user-data").write_text(user_data)
        (seed / "meta-data").write_text(f"instance-id: {instance}\n")

    def disks_changed(self, vm_id, vm):
        if vm_id not in self.names:
            return
        folders = [self._disk(vm_id) / "dev"]
        if pid := self._systemd(vm_id):
            folders.append(Path(f"/proc/{pid}/root/dev"))
        for key in (key for key in vm.config if key.startswith("virtio")):
            drive, file = split(vm.config[key]), self._disk(vm_id) / f"{key}.raw"
            run("truncate", "--size", f"{size_mib(drive['size'])}M", file)
            if (vm_id, key) not in self.loops:
                self.loops[vm_id, key] = run("losetup", "--find", "--show", file).strip()
            run("losetup", "--set-capacity", loop := self.loops[vm_id, key])
            for folder in folders:
                node = folder / f"disk/by-id/virtio-{drive['serial']}"
                node.parent.mkdir(parents=True, exist_ok=True)
                if not node.exists():
                    os.mknod(node, stat.S_IFBLK | 0o600, os.stat(loop).st_rdev)
        folders[0].mkdir(exist_ok=True)

    def stop(self, vm_id, clean):
        self.events.append(("shutdown" if clean else "power cut", self.names[vm_id]))
        if pid := self._systemd(vm_id):
            os.kill(pid, _POWER_OFF if clean else signal.SIGKILL)
        self.processes.pop(vm_id).wait(300)
        cgroups.destroy(self._groups(vm_id))

    def agent_answers(self, vm_id):
        return (
            self._disk(vm_id) / "upper/usr/lib/systemd/system/qemu-guest-agent.service"
        ).exists()

    def destroy(self, vm_id):
        if vm_id in self.names:
            self.events.append(("destroy", self.names[vm_id]))
            self.release_disks(vm_id)
            shutil.rmtree(self._disk(vm_id))
            shutil.rmtree(self.folder / "exports" / self.addresses[vm_id], ignore_errors=True)
            del self.names[vm_id]

    def release_disks(self, vm_id=None):
        for key in [key for key in self.loops if vm_id in (None, key[0])]:
            run("losetup", "--detach", self.loops.pop(key))


if __name__ == "__main__":
    cloud_image()
